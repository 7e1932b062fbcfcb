//===- TokenTable.h - A few words for each token, in shared memory --------===//
//
// One thread brings a token's tags or statistics from global memory, and all
// the threads that hold its row or column read them here. Each field is a plane
// of its own, so a step loads only those that it uses.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_GPU_TOKENTABLE_H
#define MESHATTN_LIB_TARGET_GPU_TOKENTABLE_H

#include "Target/Gpu/SharedTile.h"

namespace meshattn::kernels::gpu {

class TokenTable {
public:
  /// `start` is aligned to 8 bytes, and the team has a thread for each token.
  TokenTable(Pointer start, Team team, int64_t tokens, int64_t fields)
      : start(start), team(team), tokens(tokens), fields(fields) {}
  static int64_t bytesOf(int64_t tokens, int64_t fields);

  /// A row on its way from global memory. Whatever runs before `write` hides
  /// the time that takes.
  struct Row {
    Expr exists;
    Exprs words;
  };
  /// If `condition` holds, gives each token's thread the i32 or f32 fields that
  /// `read` finds for its place in the tile.
  Row fetch(Expr condition, llvm::function_ref<Exprs(Expr)> read) const;
  /// Likewise, but every thread reads, whether or not it will write. With no
  /// branch here, ptxas can put off what `read` does with its loads.
  Row fetchAlways(Expr condition, llvm::function_ref<Exprs(Expr)> read) const;
  void write(const Row &row) const;

  /// One field, as i32, for the rows or the columns of a `Patch`.
  Fragment read(const Coordinates &places, int64_t field) const;

private:
  Pointer start;
  Team team;
  int64_t tokens, fields;
};

/// A table of positions, segments and perhaps indices.
class TagTable {
public:
  TagTable(Pointer start, Team team, int64_t tokens, bool hasIndices)
      : table(start, team, tokens, fieldsOf(hasIndices)),
        hasIndices(hasIndices) {}
  static int64_t bytesOf(int64_t tokens, bool hasIndices) {
    return TokenTable::bytesOf(tokens, fieldsOf(hasIndices));
  }

  /// For the tile of `tokens` from `first` on.
  TokenTable::Row fetch(Expr condition, const Tokens &tokens, Expr first) const;
  void write(const TokenTable::Row &row) const { table.write(row); }
  Fragment read(const Coordinates &places, tile::Plane plane) const;

private:
  static int64_t fieldsOf(bool hasIndices) { return hasIndices ? 3 : 2; }

  TokenTable table;
  bool hasIndices;
};

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_TOKENTABLE_H
