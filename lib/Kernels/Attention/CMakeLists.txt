target_sources(MeshAttnCompiler PRIVATE
  AttentionConfig.cpp Backward.cpp BackwardHead.cpp BiasGrad.cpp Dropout.cpp
  Forward.cpp Head.cpp LargeRows.cpp Merge.cpp PairGrads.cpp Ranges.cpp
  Softmax.cpp Sums.cpp Tags.cpp Visibility.cpp)
