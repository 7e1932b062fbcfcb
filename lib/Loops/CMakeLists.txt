target_sources(MeshAttnCompiler PRIVATE
  Fuse.cpp
  Importer.cpp
  Linalg.cpp
  Nest.cpp
  NestBuilder.cpp
  Normalize.cpp
  Rules.cpp
  Split.cpp
  TensorRules.cpp)
