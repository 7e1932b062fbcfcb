target_sources(MeshAttnCompiler PRIVATE
  Append.cpp)
