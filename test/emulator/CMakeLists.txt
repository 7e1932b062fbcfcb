meshattn_add_unittest(
  EmulatorTests
  SOURCES DriverTest.cpp NcclTest.cpp PtxTest.cpp
  LIBRARIES MeshAttnEmulator)
