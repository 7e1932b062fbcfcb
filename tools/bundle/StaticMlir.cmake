# Links into the wheel's compiler library the parts of MLIR, LLVM and LLD that
# it uses. Only the link differs from other builds, so ccache has every object.
# Include it in the directory that defines the library.

# Our code has assertions and upstream's has none, so their copies of an inline
# function differ. A linker keeps one copy, and ours would abort on what upstream
# does by design. So ours become local first, and each side calls its own, as it
# does across shared libraries. Inline variables stay shared: they identify types.
string(REPLACE "<OBJECTS>" "<TARGET>.o" link "${CMAKE_CXX_CREATE_SHARED_LIBRARY}")
set(CMAKE_CXX_CREATE_SHARED_LIBRARY
    "<CMAKE_LINKER> -r --force-group-allocation -o <TARGET>.o <OBJECTS>"
    "${CMAKE_NM} --portability <TARGET>.o > <TARGET>.symbols"
    "sed -i -n \"s/ W .*//p\" <TARGET>.symbols"
    "${CMAKE_OBJCOPY} --localize-symbols=<TARGET>.symbols <TARGET>.o"
    "${link}")

# The linker takes what it needs from the archives. They are named as files,
# because their targets would bring in the shared LLVM, Z3 and Polly.
file(GLOB archives ${LLVM_LIBRARY_DIR}/libLLVM*.a)
file(GLOB mlir_archives ${MLIR_INSTALL_PREFIX}/lib/libMLIR*.a)
list(APPEND archives ${mlir_archives})
set_property(TARGET lldELF lldCommon PROPERTY INTERFACE_LINK_LIBRARIES "")

# We generate code for two back ends, and parse no assembly.
foreach(backend ${LLVM_TARGETS_TO_BUILD})
  set(parts AsmParser)
  if(backend STREQUAL LLVM_NATIVE_ARCH OR backend STREQUAL "NVPTX")
    list(FILTER archives EXCLUDE REGEX /libLLVM${backend}AsmParser[.]a$)
  else()
    list(APPEND parts AsmPrinter Target TargetInfo TargetMC)
    list(FILTER archives EXCLUDE REGEX
         "/libLLVM${backend}(AsmParser|CodeGen|Desc|Info)[.]a$")
  endif()
  foreach(part ${parts})
    target_link_options(MeshAttnCompiler PRIVATE
      LINKER:--defsym=LLVMInitialize${backend}${part}=meshattnSkipBackend)
  endforeach()
endforeach()

target_link_libraries(MeshAttnCompiler PRIVATE
  "$<LINK_GROUP:RESCAN,${archives}>" ZLIB::ZLIB zstd::libzstd_shared)
set(exports ${CMAKE_CURRENT_LIST_DIR}/Exports.map)
target_link_options(MeshAttnCompiler PRIVATE
  LINKER:--gc-sections,-z,nodynamic-undefined-weak,--version-script=${exports})
set_property(TARGET MeshAttnCompiler PROPERTY LINK_DEPENDS ${exports})
