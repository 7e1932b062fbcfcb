target_sources(MeshAttnCompiler PRIVATE MachineCode.cpp Target.cpp)

add_subdirectory(Cpu)
add_subdirectory(Nvptx)
