target_sources(MeshAttnCompiler PRIVATE
  ConvertToLlvm.cpp Nvptx.cpp SelectInstructions.cpp)
