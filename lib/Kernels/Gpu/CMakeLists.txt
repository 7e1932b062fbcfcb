target_sources(MeshAttnCompiler PRIVATE Backend.cpp Forward.cpp SharedTile.cpp
                                        Warp.cpp)
