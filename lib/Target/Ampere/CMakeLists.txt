target_sources(MeshAttnCompiler PRIVATE
  Ampere.cpp Backward.cpp BackwardTiling.cpp ByWarp.cpp Decode.cpp Forward.cpp
  Grid.cpp KeyRing.cpp Matmul.cpp Products.cpp)
