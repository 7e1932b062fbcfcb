target_sources(MeshAttnCompiler PRIVATE
  Loops.cpp)
