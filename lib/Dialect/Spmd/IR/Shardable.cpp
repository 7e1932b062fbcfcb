#include "meshattn/Dialect/Spmd/IR/Shardable.h"

using namespace mlir;

#include "meshattn/Dialect/Spmd/IR/Shardable.cpp.inc"

namespace meshattn::spmd {

static bool mayShareAxes(Factor::Kind left, Factor::Kind right) {
  using enum Factor::Kind;
  return (left == Reduced && right == Parallel) ||
         (left == Parallel && right == Reduced);
}

Sharding ShardingRule::assign(ArrayRef<Sharding> shardings) const {
  Sharding assigned(factors.size());
  SmallVector<std::pair<double, size_t>> largestFirst;
  for (auto [tensor, dims] : llvm::enumerate(tensors)) {
    double size = 1;
    for (unsigned number : dims)
      size *= static_cast<double>(factors[number].size);
    largestFirst.emplace_back(-size, tensor);
  }
  llvm::sort(largestFirst);
  for (size_t tensor : llvm::make_second_range(largestFirst)) {
    for (auto [number, dim] :
         llvm::zip_equal(tensors[tensor], shardings[tensor])) {
      Factor::Kind kind = factors[number].kind;
      if (kind == Factor::Kind::Whole)
        continue;
      Axes used;
      for (auto [other, taken] : llvm::zip_equal(factors, assigned))
        if (!mayShareAxes(kind, other.kind))
          used = used + taken.axes;
      assigned[number].refine(
          kind == Factor::Kind::Contiguous ? DimSharding(dim.axes) : dim, used);
    }
  }
  return assigned;
}

/// The sharding of a dimension of `size` items, each of which serves a run of
/// a factor's `factorSize`, that gives every device the items it needs.
static DimSharding coarsen(const DimSharding &factor, int64_t factorSize,
                           int64_t size) {
  if (size == 0 || factor.order != Order::Contiguous)
    return {};
  int64_t local = factor.place(factorSize).local();
  for (auto &[major, minor] : factor.axes.cuts())
    if (DimSharding(major).place(size).local() * (factorSize / size) ==
        local * minor.size())
      return major;
  return {};
}

Sharding ShardingRule::project(const Sharding &assigned, unsigned tensor,
                               Type type) const {
  Sharding sharding;
  for (auto [dim, number] : llvm::enumerate(tensors[tensor])) {
    int64_t size = cast<ShapedType>(type).getDimSize(dim);
    int64_t factorSize = factors[number].size;
    sharding.push_back(size == factorSize
                           ? assigned[number]
                           : coarsen(assigned[number], factorSize, size));
  }
  return sharding;
}

} // namespace meshattn::spmd
