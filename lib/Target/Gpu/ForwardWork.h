//===- ForwardWork.h - What every GPU's forward schedule has --------------===//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_GPU_FORWARDWORK_H
#define MESHATTN_LIB_TARGET_GPU_FORWARDWORK_H

#include "Kernels/Attention/Forward.h"

namespace meshattn::kernels::gpu {

/// A tile of queries, by its batch row, head and first query, as i32.
struct Assignment {
  Expr batch, head, firstQuery;
};

/// The `index`th to be started of the tiles of `rows` queries. The last queries
/// go first, since a causal mask leaves them most work.
Assignment assign(const ForwardConfig &config, const Arguments &arguments,
                  int64_t rows, Expr index);

/// What a thread carries from one tile of keys to the next.
struct Running {
  Exprs values() const;
  Running with(llvm::ArrayRef<Expr> values) const;

  Fragment accumulator;
  SoftmaxState softmax;
};

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_FORWARDWORK_H
