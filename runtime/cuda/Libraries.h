//===- Libraries.h - The CUDA driver and NCCL, opened on first use --------===//
//
// The emulator exports the same symbols as both, so it is only another file to
// open.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_CUDA_LIBRARIES_H
#define MESHATTN_RUNTIME_CUDA_LIBRARIES_H

#include "cuda/NcclApi.h"

#include <string>

namespace meshattn::runtime {

struct Driver : cuda::DriverApi {
  /// Opens and initialises the driver.
  static const Driver &get(bool emulated);

  /// "cannot <action>: <the driver's words>" unless `result` is success.
  void check(cuda::CUresult result, const char *action,
             const char *detail = "") const;
  int deviceCount() const;
};

const cuda::NcclApi &getNccl(bool emulated);

} // namespace meshattn::runtime

#endif // MESHATTN_RUNTIME_CUDA_LIBRARIES_H
