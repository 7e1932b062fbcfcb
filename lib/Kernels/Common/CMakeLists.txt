target_sources(MeshAttnCompiler PRIVATE MachineCode.cpp Emit.cpp Forward.cpp Softmax.cpp Tile.cpp Visibility.cpp)
target_sources(MeshAttnCompiler PRIVATE Merge.cpp Parallel.cpp Simple.cpp Unfused.cpp)
target_sources(MeshAttnCompiler PRIVATE Elementary.cpp ForwardConfig.cpp UserFunction.cpp)
target_sources(MeshAttnCompiler PRIVATE Dropout.cpp Ranges.cpp ScalarOps.cpp)
