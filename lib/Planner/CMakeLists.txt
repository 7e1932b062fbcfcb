target_sources(MeshAttnCompiler PRIVATE
  Forecast.cpp
  Machine.cpp
  Plan.cpp
  Planner.cpp
  Trial.cpp
  Work.cpp)
