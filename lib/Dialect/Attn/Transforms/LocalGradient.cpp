//===- LocalGradient.cpp - One device's share of attention's gradients ----===//
//
// Operands and cotangents reach the kernel as they do forward. Each gradient
// then goes home by the transpose of its operand's way there:
//
//   gather    reduce-scatter         rotate    follow K and V, then hop home
//   exchange  reverse all-to-all     keep      sum over the keys' devices
//
// Every sum is taken in f32, and a gradient is rounded after its last one.
//
// Rows with a large log-sum-exp are first added up again, over all their keys.
//
//===----------------------------------------------------------------------===//

#include "Dialect/Attn/Transforms/LocalAttention.h"

#include "Dialect/Attn/Transforms/OutOfRange.h"
#include "Dialect/Attn/Transforms/Share.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace meshattn::attn {
namespace {

using spmd::Axes;

class LocalGradient : Share {
public:
  LocalGradient(AttentionGradOp grad, const spmd::PartitionSite &site)
      : Share(grad, site), grad(grad), wantsBias(isUsed(op.getBiasMutable())),
        wantsSlopes(isUsed(op.getAlibiSlopesMutable())) {}

  Values build() {
    dout = moveQueries(grad.getDoutMutable(), kRowDims);
    lse = moveQueries(grad.getLseMutable(), kStatisticDims);
    dlse = moveQueries(grad.getDlseMutable(), kStatisticDims);
    countRealRows();
    Values keys = differentiateAll();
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

  /// Delta is far smaller than the output, so it is what moves, unless the
  /// forward op has left the output where the kernel is.
  Value buildDelta() {
    Value out = shardOf(grad.getOutMutable());
    if (roles.keep.empty() && out.getDefiningOp<spmd::AllToAllOp>())
      return create<DeltaOp>(lse.getType(),
                             moveQueries(grad.getOutMutable(), kRowDims), dout,
                             dlse);
    Value local = create<DeltaOp>(shardOf(grad.getLseMutable()).getType(), out,
                                  shardOf(grad.getDoutMutable()),
                                  shardOf(grad.getDlseMutable()));
    return moveQueries(grad.getLseMutable(), kStatisticDims, local);
  }

  //===--------------------------------------------------------------------===//
  // Steps
  //===--------------------------------------------------------------------===//

  /// Adds to `sums`, and returns these queries' part of the gradients of the K
  /// and V that device `owner` started with.
  Values differentiate(const Values &held, Value owner) {
    ValueRange results =
        createPartial<PartialGradOp>(
            PartialGradOp::gradientTypes(
                q, held[0], held[1], wantsBias ? bias : Value(), wantsSlopes),
            held, owner, sums, realBatch, realHeads, dout, lse, delta, dlse,
            totals, marks, totals ? shardOf(op.getSinksMutable()) : Value(),
            wantsBias, wantsSlopes, grad.getDeterministic())
            ->getResults();
    sums = results.drop_front(PartialGradOp::kKeyGradients);
    return results.take_front(PartialGradOp::kKeyGradients);
  }

  /// A ring must send its keys round once more for this, whatever the data. In
  /// f16 and bf16 the log-sum-exp tells each step's share of a row well enough,
  /// unless a finite mask gives the row equal, huge scores on several devices.
  void totalRows() {
    if (ring.steps() > 0 && !getElementTypeOrSelf(q).isF32() && !bias &&
        op.getScoreMod().empty())
      return;
    Values known;
    auto visit = [&](const Values &held, Value owner) {
      known = createPartial<RowTotalsOp>(RowTotalsOp::typesFor(lse), held,
                                         owner, known, realBatch, realHeads,
                                         dout, lse, delta, dlse)
                  ->getResults();
    };
    visit(own, piece(roles.localKeys().axes));
    for (auto [steps, shift] :
         {std::pair(ring.forward, 1), std::pair(ring.backward, -1)}) {
      Values held = own;
      walk(steps, {&held, &known}, [&](Value step, bool) {
        held = passOn(held, shift, /*wraps=*/true);
        visit(held, ownerAfter(step, shift, /*wraps=*/true));
      });
    }
    totals = known[0];
    marks = known[1];
    if (!roles.keep.empty())
      totals = create<spmd::AllGatherOp>(
          resized(totals.getType(), kBatchDim,
                  sizeOf(totals, kBatchDim) * roles.keep.size()),
          totals, group(roles.keep), kBatchDim);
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

  /// Takes `steps` steps in direction `shift`, starting with the keys `next`.
  /// Returns the gradients of the last keys, summed over all whom they visited.
  ///
  /// The ring always wraps: keys that an open one would not have delivered are
  /// invisible, and add nothing.
  Values visitAll(Values next, int64_t steps, int64_t shift) {
    Values gathered;
    auto advance = [&](Value step, bool isLast) {
      Values held = next;
      if (!isLast)
        next = passOn(held, shift, /*wraps=*/true);
      Values earlier = passOn(gathered, shift, /*wraps=*/true);
      Value owner = ownerAfter(step, shift, /*wraps=*/true);
      gathered = add(differentiate(held, owner), earlier);
    };
    walk(steps, {&next, &gathered, &sums}, advance);
    return gathered;
  }

  /// The device's own keys come last, to hide the other gradients' way home.
  Values differentiateAll() {
    delta = buildDelta();
    totalRows();
    SmallVector<Values> arrived;
    int64_t members = roles.rotate.size();
    for (auto [steps, shift] :
         {std::pair(ring.forward, 1), std::pair(ring.backward, -1)}) {
      if (steps == 0)
        continue;
      Values gathered =
          visitAll(passOn(own, shift, /*wraps=*/true), steps, shift);
      int64_t home = 2 * steps < members ? -steps : members - steps;
      arrived.push_back(passOn(gathered, home * shift, /*wraps=*/true));
    }
    Values keys = differentiate(own, piece(roles.localKeys().axes));
    for (const Values &part : arrived)
      keys = add(keys, part);
    return keys;
  }

  //===--------------------------------------------------------------------===//
  // The way home
  //===--------------------------------------------------------------------===//

  Value round(Value sum, const MutableOperandRange &operand) {
    Type type = getElementTypeOrSelf(operand[0].get());
    if (getElementTypeOrSelf(sum) == type)
      return sum;
    return create<arith::TruncFOp>(cast<ShapedType>(sum.getType()).clone(type),
                                   sum);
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

    int64_t heads = roles.heads.place(n.heads).local();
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
    // The ring has summed over its own devices.
    Axes parts = *roles.localQueries().axes.before(roles.rotate) +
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
    int64_t heads = sizeOf(shardOf(operand), kHeadDim);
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
    Value part = create<HeadSumsOp>(
        RankedTensorType::get({n.heads}, builder.getF32Type()), values,
        atKernel.head, realBatch, realHeads, sinks, sinks ? lse : Value(),
        sinks ? qTags : Value());
    return allReduce(part, roles.batch.axes + roles.heads.axes +
                               roles.localQueries().axes + roles.exchange +
                               keyParts);
  }

  AttentionGradOp grad;
  bool wantsBias, wantsSlopes;
  Value dout, lse, dlse, delta, totals, marks, realBatch, realHeads;
  /// The gradients that sum over the steps: q's, then any bias's and slopes'.
  Values sums;
};

} // namespace

Values buildLocal(AttentionGradOp op, const spmd::PartitionSite &site) {
  return LocalGradient(op, site).build();
}

} // namespace meshattn::attn
