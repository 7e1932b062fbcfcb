//===- LocalGradient.cpp - One device's share of attention's gradients ----===//
//
// Operands and cotangents reach the kernel as they do forward. Each gradient
// then goes home by the transpose of its operand's way there:
//
//   gather    reduce-scatter         rotate    follow K and V back home
//   exchange  reverse all-to-all     keep      sum over the keys' devices
//   fetch     send each round's back, and add up what comes
//
// Every sum is taken in f32, and a gradient is rounded after its last one.
//
// Rows with a large log-sum-exp are first added up again, over all their keys.
//
//===----------------------------------------------------------------------===//

#include "Dialect/Attn/Transforms/LocalAttention.h"

#include "Dialect/Attn/Transforms/LocalCache.h"
#include "Dialect/Attn/Transforms/OutOfRange.h"
#include "Dialect/Attn/Transforms/Share.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace meshattn::attn {
namespace {

using spmd::Axes;

class LocalGradient : Share {
public:
  LocalGradient(AttentionGradOp grad, const spmd::PartitionSite &site)
      : Share(grad, site), grad(grad), wantsBias(isUsed(op.getBiasMutable())),
        wantsSlopes(isUsed(op.getAlibiSlopesMutable())) {
    for (int64_t number : capturesReadBy(op.getScoreMod()))
      if (isUsed(op.getCapturesMutable().slice(number, 1)))
        wantedCaptures.push_back(number);
  }

  Values build() {
    dout = moveQueries(grad.getDoutMutable(), kRowDims);
    lse = moveQueries(grad.getLseMutable(), kStatisticDims);
    dlse = moveQueries(grad.getDlseMutable(), kStatisticDims);
    countRealRows();
    bool copiesBias = needsBiasForEachRow();
    if (copiesBias)
      bias = copyForEachRow(bias);
    Values keys = onEitherRing([&] { return differentiateAll(); });
    delta = keys.pop_back_val();
    sums = ValueRange(keys).drop_front(PartialGradOp::kKeyGradients);
    if (copiesBias)
      sums[1] = sumOverRows(sums[1]);
    if (qPositions)
      sums[0] = checkQueryGradients(builder, op.getLoc(), sums[0], qTags);

    Values results = {returnQueries(sums[0], op.getQMutable(), kRowDims),
                      returnKeys(keys[0], op.getKMutable()),
                      returnKeys(keys[1], op.getVMutable())};
    // The operand's own shard stands in for a gradient that nothing uses.
    if (op.getBias())
      results.push_back(wantsBias ? returnQueries(sums[1], op.getBiasMutable(),
                                                  scoreDims(op.getBias()))
                                  : shardOf(op.getBiasMutable()));
    if (op.getAlibiSlopes())
      results.push_back(wantsSlopes ? sumByHead(sums.back(), {}, roles.keep)
                                    : shardOf(op.getAlibiSlopesMutable()));
    if (op.getSinks())
      results.push_back(sumByHead(delta, shardOf(op.getSinksMutable()), {}));
    for (auto [number, capture] : llvm::enumerate(captures))
      if (getElementTypeOrSelf(capture).isFloat())
        results.push_back(returnCapture(static_cast<int64_t>(number)));
    return results;
  }

private:
  bool isUsed(const MutableOperandRange &term) {
    for (auto [operand, result] :
         llvm::zip_equal(differentiated(op), op->getResults()))
      if (!term.empty() && operand == &term[0])
        return !result.use_empty();
    return false;
  }

  void countRealRows() {
    realBatch = compute<arith::SubIOp>(constant(n.batch), atKernel.batch);
    Value shardEnd = compute<arith::AddIOp>(inShards.head,
                                            roles.heads.place(n.heads).local());
    realHeads = compute<arith::SubIOp>(
        compute<arith::MinSIOp>(shardEnd, n.heads), atKernel.head);
  }

  /// `bias_grad` adds up the pairs of one place among the keys. After a layout
  /// or a fetch, that place has another key in each batch row.
  bool needsBiasForEachRow() {
    return wantsBias && grad.getDeterministic() &&
           (op.getKvLayout() || fetch) && sizeOf(bias, 3) != 1 &&
           sizeOf(bias, kBatchDim) != sizeOf(q, kBatchDim);
  }

  /// Reads a bias at the loops of `nest`, but for the row.
  Value readRow(loops::NestBuilder &nest, unsigned loopCount, Value scores,
                AffineExpr row) {
    AffineMap all = builder.getMultiDimIdentityMap(loopCount);
    return nest.read(scores, all.getSliceMap(1, 3).insertResult(row, 0));
  }

  Value copyForEachRow(Value scores) {
    Shape shape = shapeOf(scores);
    shape[kBatchDim] = sizeOf(q, kBatchDim);
    loops::NestBuilder nest(builder, op.getLoc(), shape);
    return nest.finish(
        readRow(nest, 4, scores, builder.getAffineConstantExpr(0)));
  }

  Value sumOverRows(Value scores) {
    Shape sizes = shapeOf(scores);
    sizes.push_back(std::exchange(sizes[kBatchDim], 1));
    loops::NestBuilder nest(builder, op.getLoc(), sizes, 4);
    return nest.finish(readRow(nest, 5, scores, builder.getAffineDimExpr(4)));
  }

  /// A row's scores' gradients cancel, but the output's rounding shifts them
  /// all one way. That shows in a gradient which adds up whole rows.
  bool needsUnroundedOutput() {
    return !getElementTypeOrSelf(q).isF32() &&
           (wantsSlopes || !wantedCaptures.empty() ||
            (wantsBias && !n.keys.isAtMost(sizeOf(bias, 3))));
  }

  Value widen(Value value) {
    return create<arith::ExtFOp>(
        cast<ShapedType>(value.getType()).clone(builder.getF32Type()), value);
  }

  /// The forward pass again, where the kernel has its queries. It is all in
  /// f32, since rounded weights would do as much harm as a rounded output.
  Value attendAgain(Type type) {
    Type rows = lse.getType();
    llvm::SaveAndRestore wideQueries(q, widen(q));
    Values partial = lap([&](Values held, Value owner, ValueRange after) {
      held[0] = widen(held[0]);
      held[1] = widen(held[1]);
      return createPartial<PartialAttentionOp>({type, rows, rows}, held, owner,
                                               after, Value(), Value(), Value(),
                                               LocalCache().order, Value());
    });
    Value sinks = shardOf(op.getSinksMutable());
    Value head = sinks ? atKernel.head : Value();
    if (roles.keep.empty())
      return create<FinalizeOp>(type, rows, partial[0], partial[1], partial[2],
                                sinks, head)
          .getOut();
    Value packed = create<PackPartialOp>(
        resized(type, kFeatureDim, n.valueSize + PackPartialOp::kStatistics),
        partial[0], partial[1], partial[2]);
    int64_t parts = roles.keep.size();
    if (roles.poolsQueries.empty())
      return create<FinalizePackedOp>(type, rows, stackParts(packed), sinks,
                                      head, parts)
          .getOut();
    // Each device merges some of the pooled queries, so as not to hold them all
    // from every part.
    constexpr spmd::Order kOrder = spmd::Order::Contiguous;
    packed = allToAll(packed, roles.keep, kTokenDim, kOrder, kBatchDim, kOrder,
                      sizeOf(packed, kBatchDim) * parts);
    Size queries = sizeOf(packed, kTokenDim);
    auto merged =
        create<FinalizePackedOp>(resized(type, kTokenDim, queries),
                                 resized(rows, *kStatisticDims.tokens, queries),
                                 packed, sinks, head, parts);
    return create<spmd::AllGatherOp>(type, merged.getOut(), group(roles.keep),
                                     kTokenDim);
  }

  /// Delta is far smaller than the output, so it is what moves, unless the
  /// forward op has left the output where the kernel is.
  Value buildDelta() {
    // An infinity in Q must stay away from the keys that its query cannot see.
    // A delta of NaN keeps it so, and a finite output would not give one.
    bool saturates = op.getSoftcapAttr() || !op.getScoreMod().empty();
    Value moved = saturates ? q : Value();
    if (needsUnroundedOutput()) {
      Value wide = widen(dout);
      return create<DeltaOp>(lse.getType(), attendAgain(wide.getType()), wide,
                             dlse, moved);
    }
    Value out = shardOf(grad.getOutMutable());
    if (roles.keep.empty() && out.getDefiningOp<spmd::AllToAllOp>())
      return create<DeltaOp>(lse.getType(),
                             moveQueries(grad.getOutMutable(), kRowDims), dout,
                             dlse, moved);
    Value local = create<DeltaOp>(
        shardOf(grad.getLseMutable()).getType(), out,
        shardOf(grad.getDoutMutable()), shardOf(grad.getDlseMutable()),
        saturates ? shardOf(op.getQMutable()) : Value());
    return moveQueries(grad.getLseMutable(), kStatisticDims, local);
  }

  //===--------------------------------------------------------------------===//
  // Steps
  //===--------------------------------------------------------------------===//

  /// Adds to `sums`, and returns these queries' part of the gradients of the K
  /// and V that device `owner` started with.
  Values differentiate(const Values &held, Value owner) {
    Values wanted = llvm::map_to_vector(
        wantedCaptures, [&](int64_t number) { return captures[number]; });
    ValueRange results =
        createPartial<PartialGradOp>(
            PartialGradOp::gradientTypes(q, held[0], held[1],
                                         wantsBias ? bias : Value(), wanted,
                                         wantsSlopes),
            held, owner, sums, realBatch, realHeads, dout, lse, delta, dlse,
            totals, marks, totals ? shardOf(op.getSinksMutable()) : Value(),
            wantsBias, wantsSlopes, grad.getDeterministic(),
            wanted.empty() ? nullptr
                           : builder.getDenseI64ArrayAttr(wantedCaptures))
            ->getResults();
    sums = results.drop_front(PartialGradOp::kKeyGradients);
    return results.take_front(PartialGradOp::kKeyGradients);
  }

  /// Sends the keys out round the ring, whatever the data: the log-sum-exp
  /// cannot tell how many devices share a row's huge, equal scores.
  void totalRows() {
    Values known = lap([&](const Values &held, Value owner, ValueRange after) {
      return createPartial<RowTotalsOp>(RowTotalsOp::typesFor(lse), held, owner,
                                        after, realBatch, realHeads, dout, lse,
                                        delta, dlse);
    });
    totals = stackParts(known[0]);
    marks = known[1];
  }

  /// The keys that have come furthest in one direction of the ring.
  struct Visit {
    Values keys;
    int64_t steps, shift;
  };

  /// Builds an op for each device's keys in the ring, which adds to the results
  /// of the one before. Returns the last one's, and sets `visits`.
  ///
  /// The ring always wraps: keys that an open one would not have delivered are
  /// invisible, and add nothing.
  Values
  lap(function_ref<Operation *(const Values &held, Value owner, ValueRange)>
          build) {
    Values known = build(own, piece(roles.localKeys().axes), {})->getResults();
    for (int64_t round = 0; round < roles.rounds; ++round)
      known = build(fetch->finish(fetched[round], round), /*owner=*/{}, known)
                  ->getResults();
    visits = {{own, ring.forward, 1}, {own, ring.backward, -1}};
    llvm::erase_if(visits, [](const Visit &visit) { return visit.steps == 0; });
    for (Visit &visit : visits)
      walk(visit.steps, {&visit.keys, &known}, [&](Value step, bool) {
        visit.keys = passOn(visit.keys, visit.shift, /*wraps=*/true);
        Value owner = ownerAfter(step, visit.shift, /*wraps=*/true);
        known = build(visit.keys, owner, known)->getResults();
      });
    return known;
  }

  /// Gathers `part` from the devices that keep their keys, along the batch.
  Value stackParts(Value part) {
    if (roles.keep.empty())
      return part;
    Size rows = sizeOf(part, kBatchDim) * roles.keep.size();
    return create<spmd::AllGatherOp>(resized(part.getType(), kBatchDim, rows),
                                     part, group(roles.keep), kBatchDim);
  }

  /// Calls `advance` for steps 1 to `steps`, which changes what is `carried`.
  void walk(int64_t steps, ArrayRef<Values *> carried,
            function_ref<void(Value step, bool isLast)> advance) {
    if (steps == 0)
      return;
    advance(constant(1), steps == 1);
    int64_t step = 2;
    if (int64_t turns = (steps - 2) / 2; turns > 1) {
      loopSteps(carried, step, turns, [&](Value first) {
        advance(first, /*isLast=*/false);
        advance(compute<arith::AddIOp>(first, 1), /*isLast=*/false);
      });
      step += 2 * turns;
    }
    for (; step <= steps; ++step)
      advance(constant(step), step == steps);
  }

  Values add(Values left, const Values &right) {
    for (auto [sum, term] : llvm::zip(left, right))
      sum = create<arith::AddFOp>(sum, term);
    return left;
  }

  /// Takes the keys back the way that they came, with their gradients a step
  /// behind. Returns those of the device's own, summed over the other devices.
  Values retrace(const Visit &visit) {
    Values next = visit.keys, gathered;
    auto passBack = [&](const Values &values) {
      return passOn(values, -visit.shift, /*wraps=*/true);
    };
    auto advance = [&](Value step, bool isLast) {
      Values held = next;
      if (!isLast)
        next = passBack(held);
      Values earlier = passBack(gathered);
      Value distance = compute<arith::SubIOp>(constant(visit.steps + 1), step);
      Value owner = ownerAfter(distance, visit.shift, /*wraps=*/true);
      gathered = add(differentiate(held, owner), earlier);
    };
    walk(visit.steps, {&next, &gathered, &sums}, advance);
    return passBack(gathered);
  }

  /// The device's own keys come last, to hide the other gradients' last hop.
  /// Returns their gradients, then the `sums`, then `delta`.
  Values differentiateAll() {
    sums.clear();
    // Every round is kept, since the keys are gone through more than once.
    for (int64_t round = 0; round < roles.rounds; ++round)
      fetched.push_back(fetch->start(round));
    delta = buildDelta();
    totalRows();
    SmallVector<Values> arrived;
    for (const Visit &visit : visits)
      arrived.push_back(retrace(visit));
    Values underWay;
    auto land = [&](int64_t round) {
      if (round >= 0)
        arrived.push_back(fetch->finishBack(underWay, round));
    };
    for (int64_t round = 0; round < roles.rounds; ++round) {
      Values gradients =
          differentiate(fetch->finish(fetched[round], round), /*owner=*/{});
      land(round - 1);
      underWay = fetch->startBack(gradients, round);
    }
    if (fetch && wantsSlopes) {
      // They have a term for each key, and a round has another number of keys.
      Type type = resized(sums.back().getType(), 2, sizeOf(own[0], kTokenDim));
      fetchedSlopes = std::exchange(
          sums.back(), loops::buildZeros(builder, op.getLoc(), type));
    }
    Values keys = differentiate(own, piece(roles.localKeys().axes));
    land(roles.rounds - 1);
    for (const Values &part : arrived)
      keys = add(keys, part);
    keys.append(sums);
    keys.push_back(delta);
    return keys;
  }

  //===--------------------------------------------------------------------===//
  // The way home
  //===--------------------------------------------------------------------===//

  Value round(Value sum, const MutableOperandRange &operand) {
    Type type = getElementTypeOrSelf(operand[0].get());
    if (getElementTypeOrSelf(sum) == type)
      return sum;
    Type result = cast<ShapedType>(sum.getType()).clone(type);
    if (type.isF64())
      return create<arith::ExtFOp>(result, sum);
    return create<arith::TruncFOp>(result, sum);
  }

  Value allReduce(Value part, const Axes &axes) {
    if (axes.empty())
      return part;
    return create<spmd::AllReduceOp>(part.getType(), part, group(axes),
                                     spmd::Reduction::Sum);
  }

  Value reduceScatter(Value part, const Axes &axes, unsigned dim,
                      const Layout &dealt) {
    return create<spmd::ReduceScatterOp>(
        resized(part.getType(), dim, dealt.local), part, group(axes),
        spmd::Reduction::Sum, dim, dealt.order);
  }

  /// The transpose of `moveQueries`, for q or the bias.
  Value returnQueries(Value sum, const MutableOperandRange &operand,
                      Dims dims) {
    Layout dealt = roles.dealtQueries();
    bool splitHeads = dims.heads && !roles.exchange.empty();
    // The devices that each hold a part of the sum.
    Axes parts;
    if (sizeOf(operand[0].get(), kBatchDim) != n.batch)
      parts = roles.batch.axes;
    if (!dims.heads)
      parts = parts + roles.heads.axes;
    if (!dims.tokens)
      parts = parts + roles.localQueries().axes;
    if (dims.tokens && !splitHeads && !roles.poolsQueries.empty())
      sum = reduceScatter(sum, roles.poolsQueries, *dims.tokens, dealt);
    else if (!splitHeads)
      parts = parts + roles.exchange + roles.keep;
    sum = round(allReduce(sum, parts), operand);

    Size heads = roles.heads.place(n.heads).local();
    if (splitHeads && dims.tokens)
      sum = exchangeBack(sum, dims, dealt.order, heads);
    else if (splitHeads)
      sum =
          create<spmd::AllGatherOp>(resized(sum.getType(), *dims.heads, heads),
                                    sum, group(roles.exchange), *dims.heads);
    if (!dims.tokens)
      return sum;
    return dealBack(sum, operand[0].get().getType(), *dims.tokens,
                    shardingOf(operand));
  }

  /// The transpose of the way that K or V came.
  Value returnKeys(Value sum, const MutableOperandRange &operand) {
    Layout dealt = roles.dealtKeys();
    // A ring or a fetch has summed over its own devices.
    Axes parts = *roles.localQueries().axes.before(roles.rotate + roles.fetch) +
                 *roles.heads.axes.after(shardingOf(operand)[kHeadDim].axes);
    if (!roles.gather.empty()) {
      if (std::optional<Axes> others = parts.without(roles.gather)) {
        sum = reduceScatter(sum, roles.gather, kTokenDim, dealt);
        parts = *others;
      } else {
        if (!parts.isIndependentOf(roles.gather))
          sum = allReduce(sum, std::exchange(parts, {}));
        sum = create<spmd::SliceOp>(
            resized(sum.getType(), kTokenDim, dealt.local), sum,
            group(roles.gather), kTokenDim, dealt.order);
      }
    }
    Size heads = sizeOf(shardOf(operand), kHeadDim);
    if (needsSpreading()) {
      int64_t pieces = roles.exchange.size();
      sum = exchangeBack(sum, kRowDims, dealt.order,
                         pieces * sizeOf(sum, kHeadDim));
      sum = create<FoldHeadsOp>(resized(sum.getType(), kHeadDim, heads), sum,
                                inShards.head, inShards.kvHead, pieces,
                                roles.localHeads(), n.group());
    }
    sum = round(allReduce(sum, parts), operand);
    if (!roles.exchange.empty() && !needsSpreading())
      sum = exchangeBack(sum, kRowDims, dealt.order, heads);
    if (roles.restripesKeys)
      sum = unstripe(sum, kTokenDim, dealt.axes, n.keys);
    return sum;
  }

  /// The gradient of the slopes, or with `sinks` of those. `keyParts` are the
  /// axes along which `values` covers only some of the keys.
  Value sumByHead(Value values, Value sinks, const Axes &keyParts) {
    auto sum = [&](Value terms) -> Value {
      return create<HeadSumsOp>(
          RankedTensorType::get({n.heads}, builder.getF32Type()), terms,
          atKernel.head, realBatch, realHeads, sinks, sinks ? lse : Value(),
          sinks ? qTags : Value());
    };
    Value part = sum(values);
    if (fetchedSlopes && !sinks)
      part = create<arith::AddFOp>(part, sum(fetchedSlopes));
    return sumOverQueries(part, keyParts);
  }

  Value sumOverQueries(Value part, const Axes &keyParts) {
    return allReduce(part, roles.batch.axes + roles.heads.axes +
                               roles.localQueries().axes + roles.exchange +
                               keyParts);
  }

  Value returnCapture(int64_t number) {
    MutableOperandRange operand = op.getCapturesMutable().slice(number, 1);
    Value capture = captures[number];
    const auto *place = llvm::find(wantedCaptures, number);
    if (place == wantedCaptures.end())
      return isUsed(operand)
                 ? loops::buildZeros(builder, op.getLoc(), capture.getType())
                 : capture;
    Value parts = sums[1 + wantsBias + (place - wantedCaptures.begin())];
    Shape sizes = shapeOf(capture);
    unsigned rank = sizes.size();
    sizes.push_back(sizeOf(parts, 0));
    loops::NestBuilder nest(builder, op.getLoc(), sizes, rank);
    AffineMap partFirst =
        builder.getMultiDimIdentityMap(rank + 1).dropResult(rank).insertResult(
            builder.getAffineDimExpr(rank), 0);
    Value part = nest.finish(nest.read(parts, partFirst));
    return round(sumOverQueries(part, roles.keep), operand);
  }

  AttentionGradOp grad;
  bool wantsBias, wantsSlopes;
  /// Those that the score function reads, and whose gradients are used.
  SmallVector<int64_t> wantedCaptures;
  Value dout, lse, dlse, delta, totals, marks, realBatch, realHeads;
  /// The gradients that sum over the steps: q's, then any bias's, captures' and
  /// slopes'.
  Values sums;
  SmallVector<Visit> visits;
  SmallVector<Values> fetched;
  Value fetchedSlopes;
};

} // namespace

Values buildLocal(AttentionGradOp op, const spmd::PartitionSite &site) {
  return LocalGradient(op, site).build();
}

} // namespace meshattn::attn
