find_package(Threads REQUIRED)
add_executable(fma-peak FmaPeak.cpp)
add_executable(read-peak ReadPeak.cpp)
foreach(probe fma-peak read-peak)
  target_compile_options(${probe} PRIVATE -O2 -march=native -ffp-contract=fast)
  target_link_libraries(${probe} PRIVATE Threads::Threads)
  set_target_properties(${probe} PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                                            ${PROJECT_BINARY_DIR}/bench)
endforeach()
