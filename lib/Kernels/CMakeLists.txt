target_sources(MeshAttnCompiler PRIVATE Kernel.cpp TensorMap.cpp Tuning.cpp
                                        TuningTable.cpp)

add_subdirectory(Common)
add_subdirectory(Cpu)
add_subdirectory(Gpu)
