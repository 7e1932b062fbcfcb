target_sources(MeshAttnCompiler PRIVATE
  Attention.cpp BackwardSteps.cpp ForwardSteps.cpp Fragment.cpp GridScope.cpp
  MachineCode.cpp NonFinite.cpp Passes.cpp Product.cpp Redo.cpp
  ScheduledKernel.cpp Scope.cpp Target.cpp Tokens.cpp)

add_subdirectory(Ampere)
add_subdirectory(Cpu)
add_subdirectory(Gpu)
add_subdirectory(Hopper)
