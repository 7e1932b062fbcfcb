# A stand-in for libcuda and libnccl that runs PTX on the CPU.
find_package(Threads REQUIRED)
find_package(nlohmann_json REQUIRED CONFIG)

add_library(MeshAttnEmulator SHARED
  Collective.cpp
  Counts.cpp
  Driver.cpp
  GlobalMemory.cpp
  Graph.cpp
  Machine.cpp
  Mailroom.cpp
  Nccl.cpp
  TensorMap.cpp
  ptx/BulkCopyInstructions.cpp
  ptx/BulkStores.cpp
  ptx/ClusterInstructions.cpp
  ptx/Combine.cpp
  ptx/ControlInstructions.cpp
  ptx/ConversionInstructions.cpp
  ptx/Decoder.cpp
  ptx/FloatInstructions.cpp
  ptx/IntegerInstructions.cpp
  ptx/Launch.cpp
  ptx/MatrixDescriptor.cpp
  ptx/MatrixInstructions.cpp
  ptx/Mbarrier.cpp
  ptx/MbarrierInstructions.cpp
  ptx/MemoryInstructions.cpp
  ptx/Parser.cpp
  ptx/RegisterWatch.cpp
  ptx/SharedMemory.cpp
  ptx/Warp.cpp
  ptx/WarpProduct.cpp
  ptx/Warpgroup.cpp
  ptx/WarpgroupInstructions.cpp)
target_include_directories(MeshAttnEmulator PUBLIC ${PROJECT_SOURCE_DIR}/runtime)
target_link_libraries(MeshAttnEmulator PRIVATE Threads::Threads
                                               nlohmann_json::nlohmann_json)
target_compile_options(MeshAttnEmulator PRIVATE -fno-math-errno)
# Streams and counts outlive any one user, so the library stays loaded. It binds
# its own symbols, since a process may hold the real NCCL too.
target_link_options(MeshAttnEmulator PRIVATE LINKER:-z,nodelete
                    LINKER:-Bsymbolic)
set_target_properties(
  MeshAttnEmulator
  PROPERTIES OUTPUT_NAME meshattn_emulator
             CXX_VISIBILITY_PRESET hidden
             VISIBILITY_INLINES_HIDDEN ON)

# Lane loops are several times faster with AVX2, FMA and F16C.
if(NOT CMAKE_CROSSCOMPILING)
  include(CheckCXXSourceRuns)
  check_cxx_source_runs(
    "int main() { return !__builtin_cpu_supports(\"x86-64-v3\"); }"
    MESHATTN_EMULATOR_X86_64_V3)
endif()
if(MESHATTN_EMULATOR_X86_64_V3)
  target_compile_options(MeshAttnEmulator PRIVATE -march=x86-64-v3)
endif()
