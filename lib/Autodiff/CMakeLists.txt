target_sources(MeshAttnCompiler PRIVATE Scalar.cpp)
