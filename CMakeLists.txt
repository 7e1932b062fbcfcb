cmake_minimum_required(VERSION 3.25)
project(MeshAttn VERSION 0.1.0 LANGUAGES C CXX)

option(MESHATTN_BUILD_COMPILER "Build the compiler, which needs MLIR 22" ON)
option(MESHATTN_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})

include(tools/cmake/Settings.cmake)

add_subdirectory(runtime)
if(MESHATTN_BUILD_COMPILER)
  include(tools/cmake/Mlir.cmake)
  add_subdirectory(include/meshattn)
  add_subdirectory(lib)
endif()
add_subdirectory(tools)
if(MESHATTN_BUILD_TESTS)
  add_subdirectory(test)
endif()
