//===- Nvptx.h - Kernels as PTX -------------------------------------------===//
//
// A kernel's `gpu.module` states its chip as `#nvvm.target`. PTX is made in
// process by LLVM's NVPTX back end. Nothing calls libdevice, so no CUDA toolkit
// is needed, and the driver assembles the text for whichever GPU it finds.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_GPU_NVPTX_H
#define MESHATTN_LIB_TARGET_GPU_NVPTX_H

#include "Target/Target.h"

namespace meshattn::kernels::nvptx {

const Backend &backend();

} // namespace meshattn::kernels::nvptx

#endif // MESHATTN_LIB_TARGET_GPU_NVPTX_H
