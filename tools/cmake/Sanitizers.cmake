# ThreadSanitizer takes a build folder of its own, as it must see every library
# in the process. A fuzzer needs only its parser, so it shares the main folder
# and compiles those few files again.

option(MESHATTN_THREAD_SANITIZER "Instrument everything with ThreadSanitizer" OFF)
if(MESHATTN_THREAD_SANITIZER)
  # The tests' tensors are tiny, so optimising costs more time than it saves.
  set(CMAKE_CXX_FLAGS_RELEASE -O0)
  add_compile_options(-fsanitize=thread -gline-tables-only)
  add_link_options(-fsanitize=thread)
endif()

# meshattn_add_fuzzer(name DRIVER file SOURCES ... LIBRARIES ...)
# Adds build/fuzz/bin/name to the target `fuzzers`, and the object library
# name-parser for its SOURCES. Only the driver is part of `all`, for clang-tidy.
function(meshattn_add_fuzzer name)
  cmake_parse_arguments(arg "" "DRIVER" "SOURCES;LIBRARIES" ${ARGN})
  list(TRANSFORM arg_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/)
  add_library(${name}-driver OBJECT ${arg_DRIVER})
  add_library(${name}-parser OBJECT EXCLUDE_FROM_ALL ${arg_SOURCES})
  # clang-tidy would check a file once for each of its entries.
  set_target_properties(${name}-parser PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

  set(sanitizers -fsanitize=fuzzer,address,undefined)
  foreach(part ${name}-driver ${name}-parser)
    target_link_libraries(${part} PRIVATE ${arg_LIBRARIES})
    target_compile_definitions(${part} PRIVATE _GLIBCXX_ASSERTIONS)
    target_compile_options(${part} PRIVATE ${sanitizers} -O1 -gline-tables-only
                                           -fno-sanitize-recover=all)
  endforeach()

  add_executable(fuzz-${name} EXCLUDE_FROM_ALL)
  target_link_libraries(fuzz-${name} PRIVATE ${name}-driver ${name}-parser)
  target_link_options(fuzz-${name} PRIVATE ${sanitizers})
  set_target_properties(
    fuzz-${name} PROPERTIES OUTPUT_NAME ${name} RUNTIME_OUTPUT_DIRECTORY
                                                ${PROJECT_BINARY_DIR}/fuzz/bin)
  add_dependencies(fuzzers fuzz-${name})
endfunction()
