#include "Target/Gpu/ForwardWork.h"

#include "Target/Gpu/WorkList.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

Assignment assign(const ForwardConfig &config, const Arguments &arguments,
                  int64_t rows, Expr index) {
  Emitter &emit = index.emitter();
  auto size = [&](StringRef name) {
    return arguments[name].to(emit.getI32Type());
  };
  int64_t keyBytes = (config.headSize + config.valueSize) *
                     config.type.getIntOrFloatBitWidth() / 8;
  Expr cached = max(kCacheBytes / keyBytes / max(size("keys"), 1), 1);
  Expr allHeads = size("batch") * size("heads");
  Expr section = min(cached.to(emit.getI64Type()) * arguments["group"],
                     allHeads.to(emit.getI64Type()))
                     .to(emit.getI32Type());

  Expr tiles = ceilDiv(size("queries"), rows);
  Slot slot = slotOf(index, allHeads, tiles, section);
  return {slot.slice / size("heads"), slot.slice % size("heads"),
          (tiles - 1 - slot.turn) * rows};
}

Exprs Running::values() const {
  Exprs all = accumulator.values();
  all.append(softmax.values());
  return all;
}

Running Running::with(ArrayRef<Expr> values) const {
  return {accumulator.with(values),
          softmax.with(values.drop_front(accumulator.values().size()))};
}

} // namespace meshattn::kernels::gpu
