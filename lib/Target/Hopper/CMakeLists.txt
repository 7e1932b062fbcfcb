target_sources(MeshAttnCompiler PRIVATE
  Backward.cpp BackwardConsumer.cpp BackwardProducer.cpp Barriers.cpp
  Forward.cpp ForwardConsumer.cpp ForwardProducer.cpp Hopper.cpp Matmul.cpp
  Roles.cpp Tma.cpp Wgmma.cpp)
