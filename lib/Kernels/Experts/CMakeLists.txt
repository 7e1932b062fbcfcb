target_sources(MeshAttnCompiler PRIVATE
  Routing.cpp)
