target_sources(MeshAttnCompiler PRIVATE
  Backend.cpp Backward.cpp BackwardScratch.cpp CacheReader.cpp CacheTile.cpp
  Decode.cpp Forward.cpp Matmul.cpp Panels.cpp Stripes.cpp Vectors.cpp)
