//===- RedoPatch.h - Mending an accumulator that is in registers ----------===//

#ifndef MESHATTN_LIB_TARGET_GPU_REDOPATCH_H
#define MESHATTN_LIB_TARGET_GPU_REDOPATCH_H

#include "Target/Gpu/ForwardWork.h"
#include "Target/Gpu/Patch.h"
#include "Target/Redo.h"

namespace meshattn::kernels::gpu {

/// Gives `use` the Redo, in `layout`, of the row of a tile that is `row`.
using RedoSource =
    llvm::function_ref<void(const Layout &layout, Expr row,
                            llvm::function_ref<void(const Redo &)> use)>;

/// A finished `state` of `head`'s kind, less what hidden keys or scores past
/// its `scoreLimit` have spoilt. Whole warps call it, and `patch` gives each
/// whole rows.
/// A thread redoes up to `width` of its columns at once, a multiple of 4 that
/// the spare registers limit.
Running mend(const Patch &patch, const ForwardHead &head, const Running &state,
             int64_t width, RedoSource source);

/// Likewise for `head`'s queries from `firstQuery` on.
Running mend(const Patch &patch, const ForwardConfig &config,
             const ForwardHead &head, Expr firstQuery, const Running &state,
             int64_t width);

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_REDOPATCH_H
