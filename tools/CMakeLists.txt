add_subdirectory(meshattn-run)
add_subdirectory(bench)
