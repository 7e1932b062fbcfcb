cmake_minimum_required(VERSION 3.25)
project(RuntimeOnly LANGUAGES C)

if(NOT TARGET MeshAttn::Runtime)
  find_package(MeshAttn 0.1 REQUIRED COMPONENTS Runtime)
endif()

add_executable(runtime-only main.c)
target_link_libraries(runtime-only PRIVATE MeshAttn::Runtime)
