target_sources(MeshAttnCompiler PRIVATE
  AttentionConfig.cpp Backward.cpp BackwardConfig.cpp Decode.cpp
  DecodeConfig.cpp Dropout.cpp Forward.cpp ForwardConfig.cpp Head.cpp
  LargeRows.cpp Merge.cpp PairGrads.cpp Ranges.cpp ScoreMatrix.cpp Softmax.cpp
  Sums.cpp Tags.cpp Unfused.cpp UnfusedBackward.cpp Visibility.cpp)
