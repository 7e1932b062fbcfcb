//===- InlinePtx.h - Instructions spelled out in PTX ----------------------===//
//
// Upstream's ops leave out a wgmma with an operand in registers, and bind no
// wait to the registers that it waits for. Any other use says what it saves.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_GPU_INLINEPTX_H
#define MESHATTN_LIB_TARGET_GPU_INLINEPTX_H

#include "Dialect/Tile/Builder/Emit.h"

namespace meshattn::kernels::gpu {

/// Emits `text`, which keeps its place among other such statements and among
/// accesses to memory. In it `$0`, `$1` and so on are the results and then the
/// operands. Results start as `initial`, if given.
Exprs inlinePtx(Emitter &emit, const llvm::Twine &text,
                llvm::ArrayRef<mlir::Type> results = {},
                llvm::ArrayRef<Expr> operands = {},
                llvm::ArrayRef<Expr> initial = {});

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_INLINEPTX_H
