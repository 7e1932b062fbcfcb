find_package(CLI11 REQUIRED CONFIG)
find_package(nlohmann_json REQUIRED)

add_library(MeshAttnTensorFormats STATIC Elements.cpp TensorFormats.cpp)
target_include_directories(MeshAttnTensorFormats PUBLIC .)
target_link_libraries(MeshAttnTensorFormats
                      PUBLIC MeshAttnOutputFiles
                      PRIVATE nlohmann_json::nlohmann_json)

add_executable(meshattn-run Files.cpp Launcher.cpp Main.cpp Runner.cpp)
target_include_directories(meshattn-run PRIVATE ${PROJECT_SOURCE_DIR}/runtime)
target_link_libraries(meshattn-run PRIVATE MeshAttn::Runtime
                                           MeshAttnTensorFormats CLI11::CLI11)
# Parsing a command line needs no speed, and CLI11 is slow to optimise.
set_source_files_properties(Main.cpp PROPERTIES COMPILE_OPTIONS -O0)
