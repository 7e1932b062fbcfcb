target_sources(MeshAttnCompiler PRIVATE
  AttnToExec.cpp
  Launch.cpp
  SpmdToExec.cpp)
