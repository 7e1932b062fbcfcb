target_sources(MeshAttnCompiler PRIVATE
  Emit.cpp
  Expressions.cpp)
