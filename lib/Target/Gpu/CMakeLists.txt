target_sources(MeshAttnCompiler PRIVATE
  BackwardGrid.cpp ConvertToLlvm.cpp Entry.cpp ForwardWork.cpp InlinePtx.cpp
  Nvptx.cpp Patch.cpp RedoPatch.cpp SelectInstructions.cpp SharedTile.cpp
  TokenTable.cpp Warp.cpp WorkList.cpp)
