cmake_minimum_required(VERSION 3.25)
project(CompileAndRun LANGUAGES CXX)

if(NOT TARGET MeshAttn::Compiler)
  find_package(MeshAttn 0.1 REQUIRED COMPONENTS Compiler Runtime)
endif()

add_executable(compile-and-run Main.cpp)
target_link_libraries(compile-and-run PRIVATE MeshAttn::Compiler
                                              MeshAttn::Runtime)
