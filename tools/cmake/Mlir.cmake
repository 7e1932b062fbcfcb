# Finds MLIR 22 and LLD, and defines how our code links to them.

find_program(MESHATTN_LLVM_CONFIG llvm-config-22)
if(MESHATTN_LLVM_CONFIG)
  execute_process(COMMAND ${MESHATTN_LLVM_CONFIG} --prefix
                  OUTPUT_VARIABLE llvm_prefix OUTPUT_STRIP_TRAILING_WHITESPACE)
  list(APPEND CMAKE_PREFIX_PATH ${llvm_prefix})
endif()
find_package(MLIR REQUIRED CONFIG)
find_package(LLD REQUIRED CONFIG)
if(NOT LLVM_VERSION_MAJOR EQUAL 22)
  message(FATAL_ERROR "meshattn needs MLIR 22, but found ${LLVM_VERSION}")
endif()

# Mixing the shared libraries with the static archives gives two copies of LLVM's
# registries, and the second is empty. The wheel links only the archives
# (tools/bundle), and every other build only the shared libraries.
add_library(MeshAttnMlir INTERFACE)
target_include_directories(MeshAttnMlir SYSTEM INTERFACE
  "$<BUILD_INTERFACE:${MLIR_INCLUDE_DIRS};${LLVM_INCLUDE_DIRS}>")
set_target_properties(MeshAttnMlir PROPERTIES EXPORT_NAME Mlir)
if(NOT SKBUILD)
  target_link_libraries(MeshAttnMlir INTERFACE MLIR LLVM)
endif()

# meshattn_tablegen(Input.td  Output -gen-flag[,-flag...]  ...)
# Generates each output beside the input's place in the build tree.
add_custom_target(MeshAttnTableGen)
function(meshattn_tablegen input)
  set(outputs)
  while(ARGN)
    list(POP_FRONT ARGN output flags)
    string(REPLACE "," ";" flags ${flags})
    set(output ${CMAKE_CURRENT_BINARY_DIR}/${output})
    add_custom_command(
      OUTPUT ${output}
      COMMAND mlir-tblgen ${flags} ${CMAKE_CURRENT_SOURCE_DIR}/${input}
              -I${PROJECT_SOURCE_DIR}/include -I${MLIR_INCLUDE_DIRS}
              --write-if-changed -o ${output} -d ${output}.d
      DEPENDS ${input}
      DEPFILE ${output}.d)
    list(APPEND outputs ${output})
  endwhile()
  file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR}/include/meshattn
       ${CMAKE_CURRENT_SOURCE_DIR}/${input})
  string(MAKE_C_IDENTIFIER ${name} name)
  add_custom_target(MeshAttnTableGen${name} DEPENDS ${outputs})
  add_dependencies(MeshAttnTableGen MeshAttnTableGen${name})
endfunction()
