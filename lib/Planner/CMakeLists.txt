target_sources(MeshAttnCompiler PRIVATE
  Plan.cpp
  Work.cpp)
