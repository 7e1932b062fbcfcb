if(NOT Python_EXECUTABLE AND EXISTS ${PROJECT_SOURCE_DIR}/.venv/bin/python)
  set(Python_EXECUTABLE ${PROJECT_SOURCE_DIR}/.venv/bin/python)
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# The build directory gets a whole package: the extension, and links to the
# modules and subpackages. So each build has its own.
set(package ${CMAKE_CURRENT_BINARY_DIR}/meshattn)
file(GLOB links ${package}/*)
foreach(link IN LISTS links)
  if(IS_SYMLINK ${link})
    file(REMOVE ${link})
  endif()
endforeach()
file(MAKE_DIRECTORY ${package})
file(GLOB modules CONFIGURE_DEPENDS meshattn/*)
list(FILTER modules EXCLUDE REGEX __pycache__$)
foreach(module IN LISTS modules)
  cmake_path(GET module FILENAME name)
  file(CREATE_LINK ${module} ${package}/${name} SYMBOLIC)
endforeach()

nanobind_add_module(
  MeshAttnPython NB_SUPPRESS_WARNINGS NB_DOMAIN meshattn native/Artifact.cpp
  native/Batch.cpp native/DLPack.cpp native/Kind.cpp native/Module.cpp
  native/Program.cpp native/Rank.cpp)
target_link_libraries(MeshAttnPython PRIVATE MeshAttnCompiler MeshAttnRuntime
                                             Threads::Threads ${CMAKE_DL_LIBS})
add_dependencies(MeshAttnPython MeshAttnEmulator)
set_target_properties(
  MeshAttnPython
  PROPERTIES OUTPUT_NAME _native
             LIBRARY_OUTPUT_DIRECTORY ${package}
             INSTALL_RPATH $ORIGIN/lib
             INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS MeshAttnPython LIBRARY DESTINATION meshattn COMPONENT python
        EXCLUDE_FROM_ALL)
