target_sources(MeshAttnCompiler PRIVATE
  Ampere.cpp Backward.cpp BackwardTiling.cpp Decode.cpp DecodeBlock.cpp
  Forward.cpp Grid.cpp KeyRing.cpp Matmul.cpp Products.cpp)
