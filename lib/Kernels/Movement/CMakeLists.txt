target_sources(MeshAttnCompiler PRIVATE
  Combine.cpp Copies.cpp Tables.cpp)
