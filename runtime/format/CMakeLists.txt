# The artifact format: all that the compiler and the runtime share.
find_program(MESHATTN_FLATC flatc REQUIRED)
set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
add_custom_command(
  OUTPUT ${generated}/artifact_generated.h
  COMMAND ${MESHATTN_FLATC} --cpp --cpp-std c++17 --scoped-enums
          --gen-object-api -o ${generated}
          ${CMAKE_CURRENT_SOURCE_DIR}/artifact.fbs
  DEPENDS artifact.fbs)

add_library(MeshAttnFormat STATIC Container.cpp
                                  ${generated}/artifact_generated.h)
target_include_directories(MeshAttnFormat PUBLIC ${PROJECT_SOURCE_DIR}/runtime)
target_include_directories(MeshAttnFormat SYSTEM PUBLIC ${generated})
set_target_properties(MeshAttnFormat PROPERTIES CXX_VISIBILITY_PRESET hidden)
