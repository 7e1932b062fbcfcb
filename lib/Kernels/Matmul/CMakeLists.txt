target_sources(MeshAttnCompiler PRIVATE
  Matmul.cpp)
