target_sources(MeshAttnCompiler PRIVATE
  Backward.cpp Cpu.cpp Decode.cpp Forward.cpp Grid.cpp Matmul.cpp
  MatmulFewRows.cpp MatmulPacked.cpp MatmulTask.cpp Panels.cpp
  SharedObject.cpp Strips.cpp Vectors.cpp)
target_link_libraries(MeshAttnCompiler PRIVATE lldELF lldCommon)

# See SharedObject.cpp.
set(reset _ZN4llvm2cl25ResetAllOptionOccurrencesEv)
set(parse _ZN4llvm2cl23ParseCommandLineOptionsEiPKPKcNS_9StringRefEPNS_11raw_ostreamEPNS_3vfs10FileSystemES2_b)
set(output _ZN4llvm16FileOutputBuffer6createENS_9StringRefEmj)
target_link_options(MeshAttnCompiler PRIVATE
                    LINKER:--wrap=${reset},--wrap=${parse},--wrap=${output})
set_source_files_properties(SharedObject.cpp TARGET_DIRECTORY MeshAttnCompiler PROPERTIES
  COMPILE_DEFINITIONS "RESET_OPTIONS=\"${reset}\";PARSE_OPTIONS=\"${parse}\";CREATE_OUTPUT=\"${output}\"")
