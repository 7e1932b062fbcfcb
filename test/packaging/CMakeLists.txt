# The examples are projects of their own. Building them here too gives the
# linters their compile commands.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
add_compile_options(-O0)
add_subdirectory(${PROJECT_SOURCE_DIR}/examples/runtime_only runtime_only)
if(MESHATTN_BUILD_COMPILER)
  add_subdirectory(${PROJECT_SOURCE_DIR}/examples/compile_and_run compile_and_run)
endif()
