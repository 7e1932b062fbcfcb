//===- Moves.cpp - The steps between two shardings ------------------------===//
//
// A shortest-path search, whose nodes are spreads. Axes move in *atoms*: the
// factors into which the two ends cut each other's digits. A way may park an
// atom on a dimension that neither end splits, or deal a dimension in stripes
// on the way from one order to another.
//
//===----------------------------------------------------------------------===//

#include "Dialect/Spmd/Transforms/Moves.h"

#include <deque>
#include <queue>
#include <set>

namespace meshattn::spmd {
namespace {

using enum Move::Kind;

/// Past this many spreads, the search starts again and takes no detours.
constexpr size_t kMostSpreads = 4000;

/// Whether each shard under `coarse` is exactly the shards under `fine` of one
/// group of devices, so that collectives on shards lead from one to the other.
bool nests(const DimSharding &coarse, const DimSharding &fine, int64_t size) {
  if (coarse.axes.empty() || coarse == fine)
    return true;
  if (coarse.order != Order::Contiguous || fine.order != Order::Contiguous)
    return false;
  std::optional<Axes> rest = fine.axes.after(coarse.axes);
  return rest &&
         coarse.place(size).local() == fine.place(size).local() * rest->size();
}

Axes joined(llvm::ArrayRef<Digit> digits) {
  Axes axes;
  for (Digit digit : digits)
    axes.append(digit);
  return axes;
}

class Search {
public:
  Search(llvm::ArrayRef<int64_t> shape, const Spread &from, const Sharding &to,
         bool takesDetours)
      : shape(shape), target(to), takesDetours(takesDetours) {
    for (const Axes &axes : {usedAxes(from.sharding), from.pending})
      addCuts(axes);
    for (const Sharding &sharding : {from.sharding, to})
      for (const DimSharding &dim : sharding)
        addCuts(dim.axes);
    std::optional<size_t> spare;
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      if (!from.sharding[dim].axes.empty() || !to[dim].axes.empty())
        dims.push_back(dim);
      else if (!spare || shape[dim] > shape[*spare])
        spare = dim;
    }
    if (spare && takesDetours)
      dims.push_back(*spare);
    nodes.push_back({.move = {.kind = Slice, .after = from}});
    queue.push({0, 0, 0});
  }

  std::optional<std::vector<Move>> run() {
    while (!takesDetours || nodes.size() < kMostSpreads) {
      here = &nodes[std::get<2>(queue.top())];
      queue.pop();
      if (here->move.after == Spread{target, {}}) {
        std::vector<Move> moves;
        for (; here->previous; here = here->previous)
          moves.insert(moves.begin(), here->move);
        return moves;
      }
      if (settled.insert(keyOf(here->move.after)).second)
        expand(here->move.after);
    }
    return std::nullopt;
  }

private:
  struct Node {
    Move move;
    const Node *previous = nullptr;
    double sent = 0;
    int steps = 0;
  };
  using Key = llvm::SmallVector<int64_t, 16>;

  static Key keyOf(const Spread &spread) {
    Key key;
    auto add = [&](const Axes &axes, Order order) {
      for (Digit digit : axes.digits())
        key.append({digit.stride, digit.size});
      key.push_back(-static_cast<int64_t>(order));
    };
    for (const DimSharding &dim : spread.sharding)
      add(dim.axes, dim.order);
    add(spread.pending, Order::Contiguous);
    return key;
  }

  void addCuts(const Axes &axes) {
    for (Digit digit : axes.digits())
      cuts.insert({digit.stride, digit.stride * digit.size});
  }

  llvm::SmallVector<Digit> atomsOf(const Axes &axes) const {
    llvm::SmallVector<Digit> atoms;
    for (Digit digit : axes.digits()) {
      int64_t span = digit.stride * digit.size;
      for (int64_t cut : llvm::reverse(cuts)) {
        if (cut < span && span % cut == 0 && cut % digit.stride == 0) {
          atoms.push_back({digit.axis, cut, span / cut});
          span = cut;
        }
      }
    }
    return atoms;
  }

  /// Every cut of `axes` between atoms that leaves a minor part.
  llvm::SmallVector<std::pair<Axes, Axes>> endsOf(const Axes &axes) const {
    llvm::SmallVector<Digit> atoms = atomsOf(axes);
    llvm::SmallVector<std::pair<Axes, Axes>> ends;
    for (size_t kept = 0; kept < atoms.size(); ++kept)
      ends.emplace_back(joined(llvm::ArrayRef(atoms).take_front(kept)),
                        joined(llvm::ArrayRef(atoms).drop_front(kept)));
    return ends;
  }

  double elements(const Sharding &sharding) const {
    double count = 1;
    for (auto [dim, size] : llvm::zip_equal(sharding, shape))
      count *= static_cast<double>(dim.place(size).local());
    return count;
  }

  void add(Move move, double sent) {
    if (settled.contains(keyOf(move.after)))
      return;
    const Node &node = nodes.emplace_back(
        Node{std::move(move), here, here->sent + sent, here->steps + 1});
    queue.push({node.sent, node.steps, nodes.size() - 1});
  }

  /// `spread` with `axes` added to a dimension, if that is legal and of use.
  std::optional<Spread> extended(Spread spread, size_t dim,
                                 const Axes &axes) const {
    const DimSharding &before = spread.sharding[dim];
    DimSharding next(before.axes + axes, target[dim].order);
    if (!nests(before, next, shape[dim]) ||
        !(takesDetours || nests(next, target[dim], shape[dim])))
      return std::nullopt;
    spread.sharding[dim] = next;
    return spread;
  }

  void expand(const Spread &now) {
    Axes used = usedAxes(now.sharding) + now.pending;
    for (size_t dim : dims) {
      // What the target splits this dimension by next, and any one atom.
      llvm::SmallVector<Axes> additions;
      if (std::optional<Axes> rest =
              target[dim].axes.after(now.sharding[dim].axes)) {
        llvm::SmallVector<Digit> atoms = atomsOf(*rest);
        for (size_t count = atoms.size(); count > 0; --count)
          additions.push_back(joined(llvm::ArrayRef(atoms).take_front(count)));
      }
      if (takesDetours)
        for (Digit atom : atomsOf(usedAxes(target)))
          additions.push_back(joined(atom));
      for (const Axes &axes : additions)
        addSplits(now, used, dim, axes);
      addJoins(now, dim);
      addReorderings(now, dim);
    }
    if (now.pending.empty())
      return addPermute(now);
    auto members = static_cast<double>(now.pending.size());
    add({.kind = AllReduce, .group = now.pending, .after = {now.sharding, {}}},
        2 * (members - 1) * elements(now.sharding) / members);
  }

  void addSplits(const Spread &now, const Axes &used, size_t dim,
                 const Axes &axes) {
    std::optional<Spread> next = extended(now, dim, axes);
    if (!next)
      return;
    if (axes.isIndependentOf(used))
      return add({.kind = Slice, .group = axes, .split = dim, .after = *next},
                 0);
    if (std::optional<Axes> rest = now.pending.without(axes))
      add({.kind = ReduceScatter,
           .group = axes,
           .split = dim,
           .after = {next->sharding, *rest}},
          static_cast<double>(axes.size() - 1) * elements(next->sharding));
  }

  void addJoins(const Spread &now, size_t join) {
    for (auto &[kept, moved] : endsOf(now.sharding[join].axes)) {
      if (!nests(kept, now.sharding[join], shape[join]))
        continue;
      auto others = static_cast<double>(moved.size() - 1);
      Spread gathered = now;
      gathered.sharding[join] = kept;
      add({.kind = AllGather, .group = moved, .join = join, .after = gathered},
          others * elements(now.sharding));
      for (size_t split : dims) {
        std::optional<Spread> next = extended(gathered, split, moved);
        if (split == join || !next)
          continue;
        Sharding message = next->sharding;
        message[join] = now.sharding[join];
        add({AllToAll, moved, split, join, *next}, others * elements(message));
      }
    }
  }

  /// Where each chunk holds whole rounds of stripes, one all-to-all turns
  /// stripes into chunks or back.
  void addReorderings(const Spread &now, size_t dim) {
    const DimSharding &before = now.sharding[dim];
    DimSharding next(before.axes, before.order == Order::Striped
                                      ? target[dim].order
                                      : Order::Striped);
    Placement chunks =
        (before.order == Order::Striped ? next : before).place(shape[dim]);
    if (next == before || before.order == target[dim].order ||
        chunks.chunk() % chunks.devices != 0 ||
        chunks.local() * chunks.devices != chunks.size)
      return;
    Spread after = now;
    after.sharding[dim] = next;
    auto members = static_cast<double>(chunks.devices);
    add({AllToAll, before.axes, dim, dim, after},
        (members - 1) * elements(now.sharding) / members);
  }

  /// Each dimension that can keeps its shards, on the target's devices.
  void addPermute(const Spread &now) {
    Spread after = now;
    Axes senders, receivers;
    for (size_t dim : dims) {
      const DimSharding &before = now.sharding[dim];
      for (auto &[major, minor] : target[dim].axes.cuts()) {
        if (major.size() != before.axes.size() || major == before.axes)
          continue;
        after.sharding[dim].axes = major;
        senders = senders + before.axes;
        receivers = receivers + major;
      }
    }
    if (senders.empty())
      return;
    for (auto [number, dim] : llvm::enumerate(after.sharding))
      if (!dim.axes.isIndependentOf(
              usedAxes(llvm::ArrayRef(after.sharding).take_front(number))))
        return;
    std::optional<Axes> group = completed(senders, receivers);
    std::optional<Axes> reordered = completed(receivers, senders);
    if (group && reordered)
      add({.kind = Permute,
           .group = *group,
           .after = after,
           .receivers = *reordered},
          elements(now.sharding));
  }

  /// `axes`, and then what `other` has besides.
  std::optional<Axes> completed(const Axes &axes, const Axes &other) const {
    Axes all = axes;
    for (Digit atom : atomsOf(other)) {
      if (joined(atom).isIndependentOf(axes))
        all.append(atom);
      else if (!axes.without(joined(atom)))
        return std::nullopt;
    }
    return all;
  }

  llvm::ArrayRef<int64_t> shape;
  const Sharding &target;
  bool takesDetours;
  /// The strides at which digits are cut into atoms.
  std::set<int64_t> cuts;
  /// The dimensions that may be split.
  llvm::SmallVector<size_t> dims;
  std::deque<Node> nodes;
  const Node *here = nullptr;
  std::set<Key> settled;
  using Entry = std::tuple<double, int, size_t>;
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> queue;
};

} // namespace

std::vector<Move> findMoves(llvm::ArrayRef<int64_t> shape, const Spread &from,
                            const Sharding &to) {
  if (auto moves = Search(shape, from, to, /*takesDetours=*/true).run())
    return *moves;
  return *Search(shape, from, to, /*takesDetours=*/false).run();
}

} // namespace meshattn::spmd
