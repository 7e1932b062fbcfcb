target_sources(MeshAttnCompiler PRIVATE
  Attn/IR/AttnOps.cpp
  Attn/Transforms/Partition.cpp
  Exec/IR/ExecOps.cpp
  Exec/Transforms/Bufferize.cpp
  Exec/Transforms/GenerateKernels.cpp
  Exec/Transforms/PlanBuffers.cpp
  Spmd/IR/Shardable.cpp
  Spmd/IR/Sharding.cpp
  Spmd/IR/SpmdAttrs.cpp
  Spmd/IR/SpmdDialect.cpp
  Spmd/IR/SpmdOps.cpp
  Spmd/Transforms/Annotations.cpp
  Spmd/Transforms/Inline.cpp
  Spmd/Transforms/Partition.cpp
  Spmd/Transforms/Propagate.cpp
  Spmd/Transforms/Reshard.cpp)
