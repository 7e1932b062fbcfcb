# Installation: a relocatable CMake package, or the native part of the wheel.
#
# The components are `runtime` (which needs no MLIR), `compiler`, `plugin` and
# `development` (headers and CMake files). A wheel adds `python` and `bundle`.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/MeshAttn)
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR}
     ${CMAKE_INSTALL_FULL_LIBDIR})

# meshattn_install(component [EXPORT name] TARGETS ...)
# Our files find each other by relative paths, and MLIR where it was linked.
function(meshattn_install component)
  cmake_parse_arguments(arg "" "EXPORT" "TARGETS" ${ARGN})
  foreach(target ${arg_TARGETS})
    get_target_property(type ${target} TYPE)
    set(path "$ORIGIN")
    if(type STREQUAL "EXECUTABLE")
      string(APPEND path "/${bin_to_lib}")
    endif()
    set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH ${path})
    set_property(TARGET ${target} PROPERTY INSTALL_RPATH_USE_LINK_PATH ON)
  endforeach()
  if(arg_EXPORT)
    set(export EXPORT ${arg_EXPORT})
  endif()
  install(TARGETS ${arg_TARGETS} ${export}
          RUNTIME COMPONENT ${component}
          LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT ${component}
          INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
  if(arg_EXPORT)
    install(EXPORT ${arg_EXPORT} NAMESPACE MeshAttn:: DESTINATION ${package_dir}
            COMPONENT development)
  endif()
endfunction()

meshattn_install(runtime EXPORT MeshAttnRuntimeTargets
                 TARGETS MeshAttnRuntime meshattn-run)
meshattn_install(runtime TARGETS MeshAttnEmulator)
install(FILES include/meshattn-c/Runtime.h
        DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/meshattn-c COMPONENT development)

if(MESHATTN_BUILD_COMPILER)
  meshattn_install(compiler EXPORT MeshAttnCompilerTargets
                   TARGETS MeshAttnCompiler MeshAttnMlir meshattn-compile
                           meshattn-lsp-server meshattn-opt)
  if(TARGET MeshAttnPlugin)
    meshattn_install(plugin TARGETS MeshAttnPlugin)
  endif()
  install(DIRECTORY include/ ${PROJECT_BINARY_DIR}/include/
          DESTINATION ${CMAKE_INSTALL_INCLUDEDIR} COMPONENT development
          FILES_MATCHING PATTERN *.h PATTERN *.inc PATTERN *.td
          PATTERN CMakeFiles EXCLUDE)
endif()

set(config ${PROJECT_BINARY_DIR}/package/MeshAttnConfig)
configure_file(${CMAKE_CURRENT_LIST_DIR}/MeshAttnConfig.cmake.in ${config}.cmake
               @ONLY)
write_basic_package_version_file(${config}Version.cmake
                                 COMPATIBILITY SameMinorVersion)
install(FILES ${config}.cmake ${config}Version.cmake DESTINATION ${package_dir}
        COMPONENT development)

if(SKBUILD)
  install(
    CODE "execute_process(
            COMMAND [[${CMAKE_COMMAND}]] -E env
                    [[PYTHONPATH=${PROJECT_SOURCE_DIR}/tools:$ENV{PYTHONPATH}]]
                    [[${Python_EXECUTABLE}]] -B -m devtool.bundle
                    \"\${CMAKE_INSTALL_PREFIX}/meshattn\"
                    [[${SKBUILD_METADATA_DIR}/licenses]]
            COMMAND_ERROR_IS_FATAL ANY)"
    COMPONENT bundle)
endif()
