//===- TokenTable.h - A few words for each token, in shared memory --------===//
//
// Thread t brings token t's tags or statistics from global memory, and all the
// threads that hold its row or column read them here. Each field is a plane of
// its own, so a step loads only those that it uses.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_GPU_TOKENTABLE_H
#define MESHATTN_LIB_TARGET_GPU_TOKENTABLE_H

#include "Target/Gpu/SharedMemory.h"

namespace meshattn::kernels::gpu {

/// Stores a row that is on its way from global memory. Whatever runs before it
/// hides the time that takes.
using PendingRow = std::function<void()>;

struct TokenTable {
  TokenTable(SharedMemory &memory, int64_t tokens, int64_t fields,
             int64_t count = 1)
      : start(memory.take(count * tokens * fields * kWordBytes)),
        tokens(tokens), fields(fields) {}

  /// If `condition` holds, a thread that has a token calls `find` for its i32
  /// or f32 fields.
  PendingRow fetch(Expr thread, Expr condition,
                   llvm::function_ref<Exprs()> find) const {
    Emitter &emit = thread.emitter();
    Expr exists = condition & (thread < tokens);
    Exprs words = emit.choose(
        exists, [&] { return asWords(find()); },
        [&] { return Exprs(fields, emit.i32(0)); });
    return pending(thread, exists, words);
  }

  /// Likewise, but every thread finds those of some place in the tile. With no
  /// branch here, ptxas can put off what `find` does with its loads.
  PendingRow fetchAlways(Expr thread, Expr condition,
                         llvm::function_ref<Exprs(Expr)> find) const {
    Expr exists = condition & (thread < tokens);
    return pending(thread, exists, asWords(find(thread % tokens)));
  }

  /// One field, for the rows or the columns of a `Patch`.
  Fragment readWords(const Coordinates &places, int64_t field) const {
    const Fragment &indices = places.indices;
    Pointer plane = start.as(indices.at(0).type()) + field * tokens;
    if (indices.columns() == 1)
      return map([&](Expr place) { return plane.load(place); }, indices);
    // A thread's columns come in pairs of neighbours.
    Expr pair;
    return {1, indices.columns(), [&](unsigned, unsigned index) {
              if (index % 2 == 0)
                pair = plane.load(indices.at(0, index), 2, 2 * kWordBytes);
              return pair.lane(index % 2);
            }};
  }

  Fragment readFloats(const Coordinates &places, int64_t field) const {
    mlir::Type f32 = start.address.emitter().getF32Type();
    return map([&](Expr word) { return word.bitcast(f32); },
               readWords(places, field));
  }

  Pointer start;
  int64_t tokens, fields;

private:
  static Exprs asWords(const Exprs &row) {
    return llvm::map_to_vector(row, [](Expr field) {
      return field.bitcast(field.emitter().getI32Type());
    });
  }

  PendingRow pending(Expr thread, Expr exists, const Exprs &words) const {
    return [=, *this] {
      thread.emitter().when(exists, [&] {
        Pointer own = start.as(thread.type()) + thread;
        for (int64_t field = 0; field < fields; ++field)
          own.store(field * tokens, words[field]);
      });
    };
  }
};

/// The first of `count` tables of positions, segments and perhaps indices.
class TagTable : TokenTable {
public:
  TagTable(SharedMemory &memory, int64_t tokens, bool hasIndices,
           int64_t count = 1)
      : TokenTable(memory, tokens, hasIndices ? 3 : 2, count) {}

  TagTable operator[](Expr index) const {
    TagTable other = *this;
    other.start = start + index * (tokens * fields * kWordBytes);
    return other;
  }

  /// For the tile of `source` from `first` on.
  PendingRow fetch(Expr thread, Expr condition, const Tokens &source,
                   Expr first) const {
    return TokenTable::fetch(thread, condition, [&] {
      Exprs row;
      for (tile::Plane plane : llvm::ArrayRef(kPlanes).take_front(fields))
        row.push_back(source.tag(plane, {Fragment::of(first + thread)}).at(0));
      return row;
    });
  }

  void copy(Expr thread, const Tokens &source, Expr first) const {
    fetch(thread, thread.emitter().boolean(true), source, first)();
  }

  Fragment read(const Coordinates &places, tile::Plane plane) const {
    return readWords(places, llvm::find(kPlanes, plane) - kPlanes);
  }

  /// Its room, for a tile that needs no tags.
  Pointer words() const {
    return start.as(start.address.emitter().getI32Type());
  }

private:
  static constexpr tile::Plane kPlanes[] = {
      tile::Plane::Position, tile::Plane::Segment, tile::Plane::Index};
};

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_TOKENTABLE_H
