target_sources(MeshAttnCompiler PRIVATE Compiler.cpp)
set_source_files_properties(Compiler.cpp TARGET_DIRECTORY MeshAttnCompiler
  PROPERTIES COMPILE_DEFINITIONS MESHATTN_VERSION="${PROJECT_VERSION}")
