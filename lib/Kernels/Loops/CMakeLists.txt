target_sources(MeshAttnCompiler PRIVATE
  Loops.cpp Rows.cpp Streams.cpp)
