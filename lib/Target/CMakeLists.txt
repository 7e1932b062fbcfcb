target_sources(MeshAttnCompiler PRIVATE
  Fragment.cpp MachineCode.cpp NonFinite.cpp Redo.cpp Target.cpp)

add_subdirectory(Ampere)
add_subdirectory(Cpu)
add_subdirectory(Gpu)
add_subdirectory(Hopper)
