target_sources(MeshAttnCompiler PRIVATE
  ArithToExec.cpp
  AttnToExec.cpp
  Launch.cpp
  PartialGrad.cpp
  Scoring.cpp
  SpmdToExec.cpp)
