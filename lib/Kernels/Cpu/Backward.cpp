// A task takes a stripe of one KV head's keys through a stripe of the queries
// of each head in its group. Keys lie across the vector lanes, so the queries,
// which stream past, are never transposed:
//
//   for each few bands of keys                     held in scratch
//     for each head, and each tile of its queries  copied to scratch
//       for each band that the tile sees
//         for each strip of the band               one register block tall
//           weights[i][j] = sum over d of k[d][j] * q[i][d]
//           grads[i][j]   = sum over d of v[d][j] * dout[i][d]
//           weights and grads go through the steps of BackwardHead
//           dv[d][j] += sum over queries i of weights[i][j] * dout[i][d]
//           dk[d][j] += sum over queries i of grads[i][j] * q[i][d]
//         dq[i][d] += sum over the band's keys j of k[j][d] * grads[i][j]
//
// A band or a tile is copied only once something sees it. As in the forward
// pass, sums have three levels: a product, the scratch, and the output.

#include "Kernels/Cpu/Backward.h"

#include "Kernels/Cpu/Backend.h"
#include "Kernels/Cpu/BackwardScratch.h"
#include "Kernels/Cpu/RunRange.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::cpu {
namespace {

constexpr int64_t kColumns = RegisterBlock::kColumns;
/// How many tiles of queries dK and dV take in before they leave scratch.
constexpr int64_t kRecentTiles = 32;

/// Some consecutive bands of the task's stripe.
struct Bands {
  Expr first, count;
};

/// A tile of one head's queries, and the one that follows it.
struct QueryTile {
  const BackwardHead &head;
  Stripe::Piece piece, next;
};

void addPlainly(Pointer to, Expr value) { to.store(0, to.load() + value); }

void addAtomically(Pointer to, Expr value) {
  LLVM::AtomicRMWOp::create(value.emitter(), LLVM::AtomicBinOp::fadd,
                            to.address.value(), value.value(),
                            LLVM::AtomicOrdering::monotonic);
}

class BackwardTask {
public:
  /// `keyHead` is the first of the heads below `endHead` that share a KV head.
  BackwardTask(const BackwardConfig &config, const Target &target, Pointer base,
               const BackwardHead &keyHead, Expr endHead, const Stripe &keys,
               const Stripe &queries)
      : emit(endHead.emitter()), config(config), block(target),
        scratch(config, block, base), panels(scratch.panels), keyHead(keyHead),
        endHead(endHead), keys(keys), queries(queries) {}

  void run() const {
    // In equal parts, since a part of few bands would not pay for its tiles.
    Expr total = keys.pieceCount();
    Expr parts = ceilDiv(total, kHeldBands);
    emit.loop(0, parts, 1, [&](Expr part) {
      Expr first = part * total / parts;
      visitAll({first, (part + 1) * total / parts - first});
    });
  }

private:
  Expr firstKeyOf(const Bands &bands, Expr band) const {
    return keys[bands.first + band].first;
  }

  Bounds boundsOf(const Bands &bands) const {
    auto boundsAt = [&](Expr band) {
      return keyHead.keys.bounds(firstKeyOf(bands, band), kBandKeys);
    };
    return Bounds::of(
        emit.loop(1, bands.count, 1, boundsAt(emit.i64(0)).values(),
                  [&](Expr band, const Exprs &known) {
                    return Bounds::of(known).join(boundsAt(band)).values();
                  }));
  }

  /// Takes the bands through every tile of every head.
  void visitAll(const Bands &bands) const {
    Bounds bounds = boundsOf(bands);
    Expr tiles = queries.pieceCount();
    Expr visits = (endHead - keyHead.head) * tiles;
    emit.loop(0, visits, kRecentTiles, [&](Expr first) {
      auto visitOne = [&](Expr visit, const Exprs &loaded) {
        BackwardHead head(config, keyHead.arguments, keyHead.layout,
                          keyHead.batch, keyHead.head + visit / tiles);
        QueryTile tile{head, queries[visit % tiles],
                       queries[(visit + 1) % tiles]};
        Bounds tileBounds = head.queries.bounds(tile.piece.first, kTileQueries);
        return emit.choose(
            head.classify(tileBounds, bounds).visible,
            [&] { return Exprs{visitTile(bands, tile, loaded[0])}; },
            [&] { return loaded; });
      };
      Expr loaded = emit.loop(first, min(first + kRecentTiles, visits), 1,
                              emit.i64(0), visitOne)[0];
      emit.loop(0, bands.count, 1, [&](Expr band) {
        emit.when(((loaded >> band) & 1) != 0, [&] {
          scratch.flushBand(keyHead, band, firstKeyOf(bands, band));
        });
      });
    });
  }

  RunRange visibleQueries(const QueryTile &tile, Expr firstKey,
                          int64_t length) const {
    const BackwardHead &head = tile.head;
    Bounds keyBounds = head.keys.bounds(firstKey, length);
    return RunRange::find(tile.piece.length, [&](Expr query) {
      return head.classify(
          head.queries.bounds(tile.piece.first + query, kRunLength), keyBounds);
    });
  }

  /// `loaded` has a bit for each band that is in scratch, as has the result.
  Expr visitTile(const Bands &bands, const QueryTile &tile, Expr loaded) const {
    auto visitOne = [&](Expr band, const Exprs &known) -> Exprs {
      Expr seen = known[0];
      Expr firstKey = firstKeyOf(bands, band);
      RunRange range = visibleQueries(tile, firstKey, kBandKeys);
      emit.when(range.isVisible(), [&] {
        emit.when(seen == 0, [&] { scratch.loadTile(tile.head, tile.piece); });
        emit.when(((loaded >> band) & 1) == 0,
                  [&] { scratch.loadBand(keyHead, band, firstKey); });
        visitBand(tile, band, firstKey, range);
      });
      return {seen | (range.isVisible().to(band.type()) << band)};
    };
    Expr seen = emit.loop(0, bands.count, 1, emit.i64(0), visitOne)[0];
    emit.when(seen != 0, [&] { scratch.flushTile(tile.head, tile.piece); });
    return loaded | seen;
  }

  void visitBand(const QueryTile &tile, Expr band, Expr firstKey,
                 const RunRange &range) const {
    Expr begin = range.blockBegin(), end = range.blockEnd();
    emit.loop(0, kBandKeys, block.rows(), [&](Expr key) {
      RunRange own = visibleQueries(tile, firstKey + key, block.rows());
      auto clear = [&](Expr query) {
        panels.store(scratch.at(scratch.bandGrads, query) + key,
                     panels.filled(block.vectors, 1, 0));
      };
      emit.loop(begin, own.begin, 1, clear);
      emit.loop(max(own.begin, own.end), end, 1, clear);
      emit.when(own.isVisible(), [&] {
        visitStrip(tile, band * kBandKeys + key, firstKey + key, own);
      });
    });
    scratch.forEachSlab([&](const BackwardScratch::Slab &slab) {
      Pointer k = slab.of(scratch.at(scratch.kSlabs, band), kBandKeys);
      Pointer dq = slab.of(scratch.at(scratch.dq), kTileQueries);
      emit.loop(begin, end, kColumns, [&](Expr query) {
        Factor grads{scratch.at(scratch.bandGrads, query), 1,
                     scratch.bandGrads.stride};
        slab.panels.add(dq + query * slab.panels.rows(),
                        slab.panels.dot(k, grads, kColumns, kBandKeys));
      });
    });
  }

  /// `held` is the place in scratch of the strip's first key, `firstKey`.
  void visitStrip(const QueryTile &tile, Expr held, Expr firstKey,
                  const RunRange &range) const {
    auto multiply = [&](Region to, Region strips, Region rows, int64_t size,
                        bool prefetches) {
      Pointer panel = scratch.strip(strips, held);
      emit.loop(range.blockBegin(), range.end, kColumns, [&](Expr query) {
        if (prefetches)
          scratch.prefetch(tile.head, tile.piece, tile.next);
        Factor right{scratch.at(rows, query), 1, rows.stride};
        panels.store(scratch.at(to, query),
                     panels.dot(panel, right, kColumns, size));
      });
    };
    auto accumulate = [&](Region strips, Region from, Region rows,
                          int64_t size) {
      Pointer sums = scratch.strip(strips, held);
      panels.forEachBlock(size, [&](Expr first, int64_t columns) {
        Factor right{scratch.at(rows) + first, rows.stride, 1};
        panels.add(sums + first * block.rows(),
                   panels.dot(scratch.at(from), right, columns, range.begin,
                              range.end));
      });
    };
    multiply(scratch.weights, scratch.k, scratch.q, config.headSize, true);
    multiply(scratch.grads, scratch.v, scratch.dout, config.valueSize, false);
    differentiate(tile, held % kBandKeys, firstKey, range);
    accumulate(scratch.dv, scratch.weights, scratch.dout, config.valueSize);
    accumulate(scratch.dk, scratch.grads, scratch.q, config.headSize);
  }

  /// Turns a strip's two products into its weights and their scores' gradients.
  /// The strip starts at `place` in its band.
  void differentiate(const QueryTile &tile, Expr place, Expr firstKey,
                     const RunRange &range) const {
    const BackwardHead &head = tile.head;
    auto firstOfVector = [&](unsigned, unsigned vector) {
      return firstKey + vector * block.lanes;
    };
    Coordinates columns{Tile(1, block.vectors, firstOfVector), block.lanes};
    Tags keyTags = head.keys.tags(columns, config.needsKeyIndices());
    Tile slopes = panels.filled(1, config.alibiGrad ? block.vectors : 0, 0);

    auto turn = [&](Expr query, const Exprs &known) {
      Coordinates rows{Tile::of(tile.piece.first + query)};
      auto tags = [&] {
        return std::pair{head.queries.tags(rows, config.needsQueryIndices()),
                         keyTags};
      };
      auto vectors = [&](Region region) {
        return panels.load(scratch.at(region, query)).transposed();
      };
      auto scalar = [&](Region region) {
        return Tile::of(scratch.at(region, query).load());
      };
      BackwardHead::Weights weights =
          head.weigh(vectors(scratch.weights), scalar(scratch.shift), rows,
                     tags, range.isFull(query));
      BackwardHead::Gradients grads = head.differentiate(
          weights, vectors(scratch.grads), scalar(scratch.delta));
      panels.store(scratch.at(scratch.weights, query),
                   weights.applied.transposed());
      for (Pointer to : {scratch.at(scratch.grads, query),
                         scratch.at(scratch.bandGrads, query) + place})
        panels.store(to, grads.products.transposed());
      if (config.biasGrad)
        emit.when(
            head.sharesBias(),
            [&] { head.addBiasGrads(grads, rows, tags, addAtomically); },
            [&] { head.addBiasGrads(grads, rows, tags, addPlainly); });
      if (!config.alibiGrad)
        return known;
      return (slopes.with(known) + head.slopeGrads(grads, rows, tags)).values();
    };
    slopes = slopes.with(
        emit.loop(range.begin, range.end, 1, slopes.values(), turn));
    if (config.alibiGrad)
      columns.store(head.dslopes(), head.keys.count(),
                    columns.load(head.dslopes(), head.keys.count(), 0) +
                        slopes);
  }

  Emitter &emit;
  const BackwardConfig &config;
  RegisterBlock block;
  BackwardScratch scratch;
  const Panels &panels;
  const BackwardHead &keyHead;
  Expr endHead;
  Stripe keys, queries;
};

} // namespace

Resources backwardResources(const BackwardConfig &config,
                            const Target &target) {
  return BackwardPlan(config, RegisterBlock(target)).resources();
}

int64_t backwardBlockCount(const BackwardConfig &, const Target &,
                           IntegerLookup integer) {
  return integer("batch") * integer("kv_heads") * stripeCount(integer);
}

int64_t backwardPhaseCount(const BackwardConfig &, const Target &,
                           IntegerLookup integer) {
  return stripeCount(integer);
}

OwningOpRef<ModuleOp> generateBackward(MLIRContext *context,
                                       const Kernel &kernel,
                                       const BackwardConfig &config,
                                       const Target &target) {
  return buildKernel(context, kernel, [&](Emitter &emit, const Entry &entry) {
    const Arguments &arguments = entry.arguments;
    Expr stripes = stripeCount(arguments);
    Expr slice = entry.task / stripes, stripe = entry.task % stripes;
    Expr batch = slice / arguments["kv_heads"];
    auto [firstHead, endHead] =
        BackwardHead::group(arguments, batch, slice % arguments["kv_heads"]);
    emit.when(firstHead < endHead, [&] {
      VectorLayout layout;
      BackwardHead head(config, arguments, layout, batch, firstHead);
      Stripe keys(stripe, stripes, head.keys.count(), kBandKeys, kBandKeys);
      Stripe queries((stripe + arguments[kPhase]) % stripes, stripes,
                     head.queries.count(), kRunLength, kTileQueries);
      BackwardTask(config, target, {entry.scratch, emit.getF32Type()}, head,
                   endHead, keys, queries)
          .run();
    });
  });
}

} // namespace meshattn::kernels::cpu
