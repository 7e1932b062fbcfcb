add_subdirectory(meshattn-run)
