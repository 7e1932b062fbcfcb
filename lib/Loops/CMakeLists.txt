target_sources(MeshAttnCompiler PRIVATE
  Fuse.cpp
  Nest.cpp
  NestBuilder.cpp
  Normalize.cpp
  Rules.cpp
  TensorRules.cpp)
