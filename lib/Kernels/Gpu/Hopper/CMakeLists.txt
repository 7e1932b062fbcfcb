target_sources(
  MeshAttnCompiler
  PRIVATE Barriers.cpp
          Forward.cpp
          ForwardBuffers.cpp
          ForwardConsumer.cpp
          ForwardProducer.cpp
          ForwardTiling.cpp
          Matmul.cpp
          Roles.cpp
          Scheduler.cpp
          SwizzledTile.cpp
          Tma.cpp
          Wgmma.cpp)
