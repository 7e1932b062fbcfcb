meshattn_add_unittest(
  EmulatorTests
  SOURCES DriverTest.cpp HopperTest.cpp NcclTest.cpp PtxTest.cpp
  LIBRARIES MeshAttnEmulator)
