add_subdirectory(format)
add_subdirectory(emulator)

find_package(Threads REQUIRED)
find_package(nlohmann_json REQUIRED)

add_library(
  MeshAttnRuntime SHARED
  comm/InProcess.cpp
  comm/Job.cpp
  comm/Mpi.cpp
  comm/Nccl.cpp
  comm/NcclWatchdog.cpp
  core/Artifact.cpp
  core/Binding.cpp
  core/Buffer.cpp
  core/CApi.cpp
  core/Layout.cpp
  core/Profile.cpp
  core/Program.cpp
  core/Schedule.cpp
  core/Session.cpp
  core/TensorMap.cpp
  core/Workspace.cpp
  cpu/BlockCache.cpp
  cpu/CpuDevice.cpp
  cpu/Host.cpp
  cpu/TaskPool.cpp
  cuda/CudaDevice.cpp
  cuda/Libraries.cpp
  xla/Handler.cpp)
add_library(MeshAttn::Runtime ALIAS MeshAttnRuntime)
target_include_directories(
  MeshAttnRuntime PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(
  MeshAttnRuntime PRIVATE MeshAttnFormat nlohmann_json::nlohmann_json
                          Threads::Threads ${CMAKE_DL_LIBS})
if(MESHATTN_EMULATOR_X86_64_V3)
  set_source_files_properties(
    cuda/Libraries.cpp PROPERTIES COMPILE_DEFINITIONS
                                  MESHATTN_EMULATOR_X86_64_V3)
endif()
# The standard library's templates ignore hidden visibility; the map hides them.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/Exports.map)
target_link_options(MeshAttnRuntime PRIVATE LINKER:--version-script=${exports})
set_target_properties(
  MeshAttnRuntime
  PROPERTIES OUTPUT_NAME meshattn_runtime
             EXPORT_NAME Runtime
             CXX_VISIBILITY_PRESET hidden
             LINK_DEPENDS ${exports})
