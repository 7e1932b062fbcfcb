meshattn_add_unittest(
  EmulatorTests
  SOURCES DriverTest.cpp GraphTest.cpp HopperTest.cpp NcclTest.cpp PtxTest.cpp
  LIBRARIES MeshAttnEmulator)
