//===- Reshard.cpp - Moving a tensor between shardings --------------------===//
//
// Each step adds axes to the minor end of one dimension, takes axes off the
// minor end of another, or both. The cheapest step that makes progress goes
// first: a slice sends nothing, an all-to-all one shard, a gather many.
//
//===----------------------------------------------------------------------===//

#include "meshattn/Dialect/Spmd/Transforms/Reshard.h"

using namespace mlir;

namespace meshattn::spmd {
namespace {

/// Whether each shard under `coarse` is exactly the shards under `fine` of one
/// group of devices, so that collectives on shards lead from one to the other.
bool nests(const DimSharding &coarse, const DimSharding &fine, int64_t size) {
  if (coarse.axes.empty() || coarse == fine)
    return true;
  std::optional<Axes> rest = fine.axes.after(coarse.axes);
  return rest && coarse.order == Order::Contiguous &&
         fine.order == Order::Contiguous &&
         coarse.place(size).local() == fine.place(size).local() * rest->size();
}

struct Resharder {
  Value run() {
    while (!pending.axes.empty())
      if (!trySlice() && !tryReduceScatter())
        value = AllReduceOp::create(
            builder, location, type(), value,
            mesh.groupAttr(std::exchange(pending.axes, {})), pending.reduction);
    while (current != target)
      if (!trySlice() && !tryAllToAll())
        gather();
    return value;
  }

  /// Whether slices alone take dimension `dim` to its target.
  bool isOnTrack(size_t dim) const {
    return nests(current[dim], target[dim], global.getDimSize(dim));
  }

  /// Dimension `dim` with `axes` added, if that is a step towards its target.
  std::optional<DimSharding> extended(size_t dim, const Axes &axes) const {
    DimSharding next(current[dim].axes + axes, target[dim].order);
    int64_t size = global.getDimSize(dim);
    if (!axes.empty() && nests(current[dim], next, size) &&
        nests(next, target[dim], size))
      return next;
    return std::nullopt;
  }

  bool trySlice() {
    for (size_t dim = 0; dim < current.size(); ++dim) {
      if (!isOnTrack(dim))
        continue;
      Axes axes = target[dim]
                      .axes.after(current[dim].axes)
                      ->freePrefix(usedAxes(current) + pending.axes);
      if (std::optional<DimSharding> next = extended(dim, axes)) {
        current[dim] = *next;
        value = SliceOp::create(builder, location, type(), value,
                                mesh.groupAttr(axes), dim, next->order);
        return true;
      }
    }
    return false;
  }

  bool tryReduceScatter() {
    for (size_t dim = 0; dim < current.size(); ++dim) {
      if (!isOnTrack(dim))
        continue;
      for (auto &[axes, later] : target[dim].axes.after(current[dim].axes)->cuts()) {
        std::optional<DimSharding> next = extended(dim, axes);
        std::optional<Axes> rest = pending.axes.without(axes);
        if (!next || !rest)
          continue;
        current[dim] = *next;
        pending.axes = *rest;
        value = ReduceScatterOp::create(builder, location, type(), value,
                                        mesh.groupAttr(axes), pending.reduction,
                                        dim, next->order);
        return true;
      }
    }
    return false;
  }

  bool tryAllToAll() {
    for (size_t join = 0; join < current.size(); ++join) {
      if (isOnTrack(join))
        continue;
      DimSharding before = current[join];
      auto cuts = before.axes.cuts();
      for (auto &[kept, moved] : llvm::reverse(cuts)) {
        if (!nests(kept, before, global.getDimSize(join)))
          continue;
        for (size_t split = 0; split < current.size(); ++split) {
          std::optional<DimSharding> next = extended(split, moved);
          if (split == join || !next)
            continue;
          current[split] = *next;
          current[join] = kept;
          value = AllToAllOp::create(builder, location, type(), value,
                                     mesh.groupAttr(moved), split, next->order,
                                     join, before.order);
          return true;
        }
      }
    }
    return false;
  }

  /// Gathers as little of the first dimension that is off track as puts it on.
  void gather() {
    size_t dim = 0;
    while (isOnTrack(dim))
      ++dim;
    DimSharding before = current[dim];
    int64_t size = global.getDimSize(dim);
    for (auto &[kept, gathered] : before.axes.cuts()) {
      if (!nests(kept, before, size) || !nests(kept, target[dim], size))
        continue;
      current[dim] = kept;
      value = AllGatherOp::create(builder, location, type(), value,
                                  mesh.groupAttr(gathered), dim, before.order);
      return;
    }
  }

  Type type() const { return localType(global, current); }

  OpBuilder &builder;
  Location location;
  const Mesh &mesh;
  Value value;
  RankedTensorType global;
  Sharding current;
  const Sharding &target;
  Pending pending;
};

} // namespace

Value reshard(OpBuilder &builder, Location location, const Mesh &mesh,
              Value shard, Type global, const Sharding &from,
              const Sharding &to, const Pending &pending) {
  if (from == to && pending.axes.empty())
    return shard;
  return Resharder{
      builder, location, mesh, shard, cast<RankedTensorType>(global), from, to, pending}
      .run();
}

} // namespace meshattn::spmd
