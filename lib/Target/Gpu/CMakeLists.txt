target_sources(MeshAttnCompiler PRIVATE
  ConvertToLlvm.cpp InlinePtx.cpp Nvptx.cpp Patch.cpp RedoPatch.cpp
  SelectInstructions.cpp SharedTile.cpp Threads.cpp)
