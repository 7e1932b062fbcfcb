target_sources(MeshAttnCompiler PRIVATE
  Differentiate.cpp
  Nests.cpp
  Scalar.cpp
  Transposer.cpp)
