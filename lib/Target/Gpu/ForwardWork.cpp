#include "Target/Gpu/ForwardWork.h"

#include "Target/Gpu/WorkList.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

Assignment assign(const AttentionWork &config, const Arguments &arguments,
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

Expr SplitSchedule::blockCount(const Arguments &sizes,
                               ArrayRef<Expr> extents) const {
  Expr count = ceilDiv(work.usualRows(sizes), tileRows);
  for (Expr extent : extents)
    count = count * extent;
  return count;
}

void SplitSchedule::forEachTile(
    tile::KernelOp op, const Entry &entry, const Layout &layout,
    function_ref<void(const ForwardSteps &, Expr)> body) const {
  allowAllRegisters(entry.emit);
  ForwardProgram program(op);
  Expr rest = entry.block;
  auto digit = [&](Expr count) {
    count = count.to(rest.type());
    return std::exchange(rest, rest / count) % count;
  };
  Expr tiles =
      ceilDiv(work.usualRows(entry.arguments).to(rest.type()), tileRows);
  Expr tile = digit(tiles);
  Scope sizes(op, entry.arguments, layout);
  Exprs point;
  for (Value extent :
       llvm::reverse(program.held->getParentOp()->getOperands().drop_front()))
    point.insert(point.begin(), digit(sizes.scalar(extent)));
  point.insert(point.begin(), rest);
  ForwardSteps head(program, entry.arguments, layout, point);
  entry.emit.loop(tile * tileRows, head.rowCount.to(rest.type()),
                  tiles * tileRows, [&](Expr first) { body(head, first); });
}

} // namespace meshattn::kernels::gpu
