target_sources(MeshAttnCompiler PRIVATE
  Builder/Emit.cpp
  Transforms/Elementary.cpp
  Transforms/ScalarOps.cpp)
