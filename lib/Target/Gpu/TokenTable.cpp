#include "Target/Gpu/TokenTable.h"

#include "Target/Gpu/Entry.h"

using namespace mlir;

namespace meshattn::kernels::gpu {

int64_t TokenTable::bytesOf(int64_t tokens, int64_t fields) {
  return tokens * fields * kWordBytes;
}

static Exprs asWords(const Exprs &fields) {
  return llvm::map_to_vector(fields, [](Expr field) {
    return field.bitcast(field.emitter().getI32Type());
  });
}

TokenTable::Row TokenTable::fetch(Expr condition,
                                  function_ref<Exprs(Expr)> read) const {
  Emitter &emit = condition.emitter();
  Expr exists = condition & (team.thread < tokens);
  return {exists, emit.choose(
                      exists, [&] { return asWords(read(team.thread)); },
                      [&] { return Exprs(fields, emit.i32(0)); })};
}

TokenTable::Row TokenTable::fetchAlways(Expr condition,
                                        function_ref<Exprs(Expr)> read) const {
  return {condition & (team.thread < tokens),
          asWords(read(team.thread % tokens))};
}

void TokenTable::write(const Row &row) const {
  row.exists.emitter().when(row.exists, [&] {
    Pointer own = start.as(team.thread.type()) + team.thread;
    for (int64_t field = 0; field < fields; ++field)
      own.store(field * tokens, row.words[field]);
  });
}

Fragment TokenTable::read(const Coordinates &places, int64_t field) const {
  Pointer plane = start.as(team.thread.type()) + field * tokens;
  const Fragment &indices = places.indices;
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

constexpr tile::Plane kFields[] = {tile::Plane::Position, tile::Plane::Segment,
                                   tile::Plane::Index};

TokenTable::Row TagTable::fetch(Expr condition, const Tokens &tokens,
                                Expr first) const {
  return table.fetch(condition, [&](Expr place) {
    Exprs fields;
    for (tile::Plane plane : ArrayRef(kFields).take_front(fieldsOf(hasIndices)))
      fields.push_back(tokens.tag(plane, {Fragment::of(first + place)}).at(0));
    return fields;
  });
}

Fragment TagTable::read(const Coordinates &places, tile::Plane plane) const {
  return table.read(places, llvm::find(kFields, plane) - kFields);
}

} // namespace meshattn::kernels::gpu
