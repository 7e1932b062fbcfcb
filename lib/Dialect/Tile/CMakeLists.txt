target_sources(MeshAttnCompiler PRIVATE
  Builder/Emit.cpp IR/TileOps.cpp Transforms/Doubles.cpp
  Transforms/Elementary.cpp
  Transforms/ExpandMath.cpp Transforms/Layouts.cpp Transforms/ScalarOps.cpp)
