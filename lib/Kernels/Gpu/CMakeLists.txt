target_sources(
  MeshAttnCompiler
  PRIVATE Backend.cpp
          Backward.cpp
          BackwardGrid.cpp
          BackwardTiling.cpp
          Forward.cpp
          Patch.cpp
          Products.cpp
          SharedTile.cpp
          TokenTable.cpp
          Warp.cpp
          WorkList.cpp)
