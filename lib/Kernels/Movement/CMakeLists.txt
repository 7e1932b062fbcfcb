target_sources(MeshAttnCompiler PRIVATE
  Collectives.cpp Tables.cpp)
