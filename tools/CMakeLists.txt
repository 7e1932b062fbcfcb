add_library(MeshAttnOutputFiles STATIC output/OutputFiles.cpp)
target_include_directories(MeshAttnOutputFiles PUBLIC .)

add_subdirectory(meshattn-run)
if(NOT SKBUILD)
  add_subdirectory(bench)
endif()
if(NOT MESHATTN_BUILD_COMPILER)
  return()
endif()

# Code that uses the compiler's headers without linking to its library, because
# the wheel puts it inside that library.
function(meshattn_add_tool_code name)
  add_library(${name} OBJECT ${ARGN})
  add_dependencies(${name} MeshAttnTableGen)
  target_link_libraries(${name} PRIVATE MeshAttnMlir MeshAttnOutputFiles)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include)
  target_include_directories(${name} SYSTEM PRIVATE ${PROJECT_BINARY_DIR}/include)
  target_compile_options(${name} PRIVATE -O1)
  target_compile_definitions(${name} PRIVATE
                             MESHATTN_VERSION="${PROJECT_VERSION}")
endfunction()

function(meshattn_add_command name entry)
  add_executable(${name} Command.c)
  target_compile_definitions(${name} PRIVATE MESHATTN_COMMAND=${entry})
  target_link_libraries(${name} PRIVATE MeshAttn::Compiler)
endfunction()

meshattn_add_command(meshattn-compile meshattnCompileMain)
meshattn_add_command(meshattn-opt meshattnOptMain)
meshattn_add_command(meshattn-lsp-server meshattnLspServerMain)
meshattn_add_tool_code(MeshAttnCompileMain meshattn-compile/Main.cpp)
meshattn_add_tool_code(MeshAttnLspServerMain meshattn-lsp-server/Main.cpp)
# Every build compiles the wheel's code, so that the linters see it.
meshattn_add_tool_code(MeshAttnBundleCode bundle/Omitted.cpp bundle/Opt.cpp)

if(SKBUILD)
  target_link_libraries(MeshAttnCompiler PRIVATE
    MeshAttnBundleCode MeshAttnCompileMain MeshAttnLspServerMain)
else()
  meshattn_add_tool_code(MeshAttnOptMain meshattn-opt/Main.cpp)
  meshattn_add_tool_code(MeshAttnPluginCode plugin/Plugin.cpp)
  target_link_libraries(meshattn-compile PRIVATE MeshAttnCompileMain)
  target_link_libraries(meshattn-opt PRIVATE MeshAttnOptMain)
  target_link_libraries(meshattn-lsp-server PRIVATE MeshAttnLspServerMain)
  add_library(MeshAttnPlugin MODULE)
  set_target_properties(MeshAttnPlugin PROPERTIES OUTPUT_NAME meshattn_plugin)
  target_link_libraries(MeshAttnPlugin PRIVATE MeshAttnPluginCode
                                               MeshAttn::Compiler)
endif()
