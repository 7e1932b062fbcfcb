target_sources(
  MeshAttnCompiler
  PRIVATE Backend.cpp
          Backward.cpp
          BackwardGrid.cpp
          BackwardTiling.cpp
          Forward.cpp
          ForwardWork.cpp
          InlinePtx.cpp
          Matmul.cpp
          Patch.cpp
          Products.cpp
          SharedTile.cpp
          TokenTable.cpp
          Warp.cpp
          WorkList.cpp)

add_subdirectory(Hopper)
