target_sources(MeshAttnCompiler PRIVATE
  AttnToExec.cpp
  Contraction.cpp
  CountedKeys.cpp
  Experts.cpp
  Fetch.cpp
  Items.cpp
  Launch.cpp
  ListBatches.cpp
  LoopsToExec.cpp
  PartialGrad.cpp
  RowGroup.cpp
  Scoring.cpp
  SpmdToExec.cpp
  Strides.cpp
  Term.cpp
  TileClasses.cpp
  Traversal.cpp)
