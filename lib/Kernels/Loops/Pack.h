//===- Pack.h - Loading and storing a few turns of a loop at once ---------===//

#ifndef MESHATTN_LIB_KERNELS_LOOPS_PACK_H
#define MESHATTN_LIB_KERNELS_LOOPS_PACK_H

#include "Target/Fragment.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

namespace meshattn::kernels {

/// Consecutive turns of a loop, which are taken at once.
struct Pack {
  Expr first;
  int64_t lanes;
  /// How many of them there are, if they may be fewer than the lanes.
  std::optional<Expr> count;
  /// Whether its elements in a contiguous buffer are aligned as one.
  bool isAligned = false;

  /// Runs `body` for a pack that is known to be full, or else for this one.
  Exprs eitherWay(llvm::function_ref<Exprs(const Pack &)> body) const {
    if (!count)
      return body(*this);
    return first.emitter().choose(
        *count == lanes, [&] { return body({first, lanes}); },
        [&] { return body(*this); });
  }

  Expr mask() const {
    mlir::Type i32 = first.emitter().getI32Type();
    return laneNumbers(first.emitter(), i32, lanes) < count->to(i32);
  }

  /// Without a `stride`, the elements are contiguous.
  Expr load(Pointer row, std::optional<Expr> stride) const {
    Emitter &emit = first.emitter();
    if (stride) {
      Exprs elements;
      for (int64_t lane = 0; lane < lanes; ++lane)
        elements.push_back(at(row, *stride, lane).load());
      return join(elements);
    }
    if (!count)
      return row.load(first, lanes, alignment(row));
    mlir::Type type = withLanes(row.element, lanes);
    return emit.make<mlir::LLVM::MaskedLoadOp>(type, (row + first).address,
                                               mask(), emit.constant(type, 0),
                                               alignment(row));
  }

  void store(Pointer row, std::optional<Expr> stride, Expr value) const {
    if (stride && lanes > 1) {
      // Spare lanes land on the last element, before its own lane does.
      for (int64_t lane = lanes; lane-- > 0;)
        at(row, *stride, lane).store(0, value.lane(lane));
    } else if (stride) {
      at(row, *stride, 0).store(0, value);
    } else if (count) {
      mlir::LLVM::MaskedStoreOp::create(first.emitter(), value,
                                        (row + first).address, mask(),
                                        alignment(row));
    } else {
      row.store(first, value, alignment(row));
    }
  }

private:
  Pointer at(Pointer row, Expr stride, int64_t lane) const {
    Expr turn = count ? min(*count - 1, lane) : first.emitter().i64(lane);
    return row + first * stride + turn * stride;
  }
  unsigned alignment(Pointer row) const {
    int64_t bytes = row.element.getIntOrFloatBitWidth() / 8;
    return std::min<int64_t>(isAligned ? bytes * lanes : bytes, 16);
  }
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_LOOPS_PACK_H
