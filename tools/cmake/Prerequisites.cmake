# Chooses the compiler, and names the Debian packages that a build lacks.

# Call before project(). Clang 22 is the default; CC, CXX and CMake's own
# variables name another.
function(meshattn_choose_compilers)
  if(CMAKE_C_COMPILER OR CMAKE_CXX_COMPILER OR CMAKE_TOOLCHAIN_FILE
     OR NOT "$ENV{CC}$ENV{CXX}$ENV{CMAKE_TOOLCHAIN_FILE}" STREQUAL "")
    return()
  endif()
  find_program(c clang-22 NO_CACHE)
  find_program(cxx clang++-22 NO_CACHE)
  if(NOT c OR NOT cxx)
    message(FATAL_ERROR "meshattn is built with Clang 22: install the Debian "
                        "package clang-22, or name compilers in CC and CXX")
  endif()
  set(CMAKE_C_COMPILER ${c} PARENT_SCOPE)
  set(CMAKE_CXX_COMPILER ${cxx} PARENT_SCOPE)
endfunction()

# Call after project(). Fails once, with every package that is missing.
function(meshattn_check_packages)
  # Each package, and a program or header that shows it is there.
  set(needs
      flatbuffers-compiler flatc
      libflatbuffers-dev flatbuffers/flatbuffers.h
      libcli11-dev CLI/CLI.hpp
      libxxhash-dev xxhash.h
      nlohmann-json3-dev nlohmann/json.hpp)
  # An MLIR that the user names need not be laid out as Debian's is.
  if(MESHATTN_BUILD_COMPILER AND NOT MLIR_DIR)
    list(APPEND needs
         llvm-22-dev llvm/IR/Module.h
         libmlir-22-dev mlir/IR/Operation.h
         mlir-22-tools mlir-tblgen
         liblld-22-dev lld/Common/Driver.h
         libzstd-dev zstd.h
         zlib1g-dev zlib.h)
  endif()
  set(missing)
  while(needs)
    list(POP_FRONT needs package name)
    unset(found)
    if(name MATCHES /|[.]h$)
      find_path(found ${name} PATHS /usr/lib/llvm-22/include NO_CACHE)
    else()
      find_program(found ${name} PATHS /usr/lib/llvm-22/bin NO_CACHE)
    endif()
    if(NOT found)
      list(APPEND missing ${package})
    endif()
  endwhile()
  if(missing)
    list(JOIN missing " " packages)
    message(FATAL_ERROR "meshattn needs these Debian packages, or their "
                        "equivalents:\n  apt-get install ${packages}")
  endif()
endfunction()
