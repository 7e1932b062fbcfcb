target_sources(MeshAttnCompiler PRIVATE Differentiate.cpp Scalar.cpp)
