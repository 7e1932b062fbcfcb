target_sources(MeshAttnCompiler PRIVATE
  Machine.cpp
  Plan.cpp
  Planner.cpp
  Trial.cpp
  Work.cpp)
