#include "Kernels/Gpu/Hopper/Tma.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {

TensorMap mapRows(IntegerLookup integer, StringRef buffer, StringRef strides,
                  StringRef tokens, StringRef heads, Type element, int64_t rows,
                  int64_t width) {
  auto stride = [&](StringRef dimension) {
    return integer((strides + "_" + dimension + "_stride").str());
  };
  return {buffer.str(),
          element,
          {{width, 1, panelWidth(element)},
           {integer(tokens), stride("token"), rows},
           {integer(heads), stride("head"), 1},
           {integer("batch"), stride("batch"), 1}},
          kPanelPitch};
}

/// Emits `copy` for each panel. Its operands are the panel, the map, the four
/// coordinates and then any `more`.
static void copyPanels(StringRef copy, Expr map, const SwizzledTile &tile,
                       Origin origin, ArrayRef<Expr> more = {}) {
  Emitter &emit = map.emitter();
  for (int64_t index = 0; index < tile.panels(); ++index) {
    Exprs operands = {tile.panel(index).address,
                      map,
                      origin.column +
                          emit.i32(index * panelWidth(tile.element())),
                      origin.token,
                      origin.head,
                      origin.batch};
    operands.append(more.begin(), more.end());
    inlinePtx(emit, copy, {}, operands);
  }
}

static void copyOut(StringRef copy, Expr map, const SwizzledTile &tile,
                    Origin origin) {
  Emitter &emit = map.emitter();
  emit.when(electLane(emit), [&] {
    copyPanels((copy + " [$1, {$2, $3, $4, $5}], [$0];").str(), map, tile,
               origin);
    inlinePtx(emit, "cp.async.bulk.commit_group;");
  });
}

void Tma::prefetch() const {
  Emitter &emit = address.emitter();
  emit.when(electLane(emit), [&] {
    inlinePtx(emit, "prefetch.tensormap [$0];", {}, {address});
  });
}

void Tma::load(const SwizzledTile &tile, Origin origin,
               Mbarrier barrier) const {
  Emitter &emit = address.emitter();
  emit.when(electLane(emit), [&] {
    inlinePtx(emit,
              "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$0], " +
                  Twine(tile.panels() * tile.rows() * kPanelPitch) + ";",
              {}, {barrier.word.address});
    copyPanels("cp.async.bulk.tensor.4d.shared::cluster.global"
               ".mbarrier::complete_tx::bytes"
               " [$0], [$1, {$2, $3, $4, $5}], [$6];",
               address, tile, origin, {barrier.word.address});
  });
}

void Tma::store(const SwizzledTile &tile, Origin origin) const {
  copyOut("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group", address,
          tile, origin);
}

void Tma::add(const SwizzledTile &tile, Origin origin) const {
  copyOut("cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group",
          address, tile, origin);
}

// Groups belong to threads, and the lanes that were not elected have none.
void awaitStores(Emitter &emit, int64_t younger) {
  inlinePtx(emit, "cp.async.bulk.wait_group.read " + Twine(younger) + ";");
  inlinePtx(emit, "bar.warp.sync -1;");
}

void completeStores(Emitter &emit) {
  inlinePtx(emit, "cp.async.bulk.wait_group 0;");
}

} // namespace meshattn::kernels::gpu::hopper
