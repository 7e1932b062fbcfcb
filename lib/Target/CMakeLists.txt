target_sources(MeshAttnCompiler PRIVATE
  Attention.cpp Dialects.cpp Fragment.cpp GridScope.cpp Passes.cpp Product.cpp
  ScheduledKernel.cpp Scope.cpp Target.cpp)

add_subdirectory(Ampere)
add_subdirectory(Cpu)
add_subdirectory(Gpu)
add_subdirectory(Hopper)
