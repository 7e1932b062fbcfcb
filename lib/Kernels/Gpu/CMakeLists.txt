target_sources(
  MeshAttnCompiler
  PRIVATE Backend.cpp
          Backward.cpp
          BackwardGrid.cpp
          BackwardTiling.cpp
          Decode.cpp
          DecodeBlock.cpp
          Forward.cpp
          ForwardWork.cpp
          InlinePtx.cpp
          KeyRing.cpp
          Matmul.cpp
          Patch.cpp
          Products.cpp
          RedoPatch.cpp
          SharedTile.cpp
          TokenTable.cpp
          Warp.cpp
          WorkList.cpp)

add_subdirectory(Hopper)
