target_sources(MeshAttnCompiler PRIVATE Backend.cpp Forward.cpp Link.cpp
                                        Vectors.cpp)
target_link_libraries(MeshAttnCompiler PRIVATE lldELF lldCommon)
