target_sources(MeshAttnCompiler PRIVATE
  Backward.cpp BackwardBlock.cpp BackwardConsumer.cpp BackwardProducer.cpp
  BackwardTiling.cpp Barriers.cpp Forward.cpp ForwardBuffers.cpp
  ForwardConsumer.cpp ForwardProducer.cpp ForwardTiling.cpp Hopper.cpp
  Matmul.cpp Roles.cpp Tma.cpp Wgmma.cpp)
