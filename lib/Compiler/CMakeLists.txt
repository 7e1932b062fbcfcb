target_sources(MeshAttnCompiler PRIVATE
  Compile.cpp
  Entry.cpp
  KernelImages.cpp
  Registration.cpp)
