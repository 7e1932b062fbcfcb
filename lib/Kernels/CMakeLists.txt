target_sources(MeshAttnCompiler PRIVATE
  Declaration.cpp Kernel.cpp TuningTable.cpp UserFunction.cpp)

add_subdirectory(Attention)
add_subdirectory(Cache)
add_subdirectory(Experts)
add_subdirectory(Loops)
add_subdirectory(Matmul)
add_subdirectory(Movement)
