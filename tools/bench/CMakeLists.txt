add_executable(fma-peak FmaPeak.cpp)
target_compile_options(fma-peak PRIVATE -O2 -march=native -ffp-contract=fast)
find_package(Threads REQUIRED)
target_link_libraries(fma-peak PRIVATE Threads::Threads)
set_target_properties(fma-peak PROPERTIES RUNTIME_OUTPUT_DIRECTORY
                                          ${PROJECT_BINARY_DIR}/bench)
