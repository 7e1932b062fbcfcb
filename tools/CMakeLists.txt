add_subdirectory(meshattn-run)
add_subdirectory(bench)

if(MESHATTN_BUILD_COMPILER)
  foreach(tool meshattn-compile meshattn-opt)
    add_executable(${tool} ${tool}/Main.cpp)
    target_link_libraries(${tool} PRIVATE MeshAttn::Compiler)
    target_compile_options(${tool} PRIVATE -O1)
    target_compile_definitions(${tool} PRIVATE
                               MESHATTN_VERSION="${PROJECT_VERSION}")
  endforeach()
endif()
