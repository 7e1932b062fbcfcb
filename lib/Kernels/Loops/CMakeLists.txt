target_sources(MeshAttnCompiler PRIVATE
  LoopConfig.cpp Loops.cpp)
