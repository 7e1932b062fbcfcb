//===- LocalAttention.cpp - One device's share of an attention ------------===//
//
// Every strategy is the same sequence, less the steps whose axes are empty:
//
//   restripe -> pool tokens (and split heads) -> attend, round the ring
//            -> merge the kept partials -> undo the pooling and the restriping
//
//===----------------------------------------------------------------------===//

#include "Dialect/Attn/Transforms/LocalAttention.h"

#include "meshattn/Dialect/Attn/Transforms/Partition.h"
#include "meshattn/Dialect/Attn/Transforms/Roles.h"
#include "meshattn/Dialect/Spmd/Transforms/Reshard.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace meshattn::attn {
namespace {

using spmd::Axes;
using spmd::Order;
using Values = SmallVector<Value>;

/// Where a tensor has its tokens and its heads, if it has them.
struct Dims {
  std::optional<unsigned> tokens, heads;
};
constexpr Dims kRowDims{kTokenDim, kHeadDim};
constexpr Dims kIdDims{1, std::nullopt};
/// Those of the log-sum-exp, and of a partial's `max` and `sum`.
constexpr Dims kStatisticDims{2, 1};

int64_t sizeOf(Value value, unsigned dim) {
  return cast<ShapedType>(value.getType()).getDimSize(dim);
}

RankedTensorType resized(Type type, unsigned dim, int64_t size) {
  auto tensor = cast<RankedTensorType>(type);
  SmallVector<int64_t> shape(tensor.getShape());
  shape[dim] = size;
  return tensor.clone(shape);
}

class LocalAttention {
public:
  LocalAttention(AttentionOp op, const spmd::PartitionSite &site)
      : op(op), site(site), builder(site.builder),
        roles(Roles::of(op, site.factors)), n(roles.global) {}

  Values build() {
    batchOffset = offset(roles.batch, n.batch);
    headOffset = offset(roles.heads, n.heads);
    kvHeadOffset = offset(shardingOf(op.getKMutable())[kHeadDim], n.kvHeads);
    lengths = shardOf(op.getKvLengthsMutable());

    q = moveQueries(op.getQMutable(), kRowDims);
    bias = moveScores(op.getBiasMutable());
    mask = moveScores(op.getMaskMutable());
    Layout queries = roles.localQueries();
    qTags = tags(queries, piece(queries.axes),
                 moveQueries(op.getQPositionsMutable(), kIdDims),
                 moveQueries(op.getQSegmentsMutable(), kIdDims),
                 /*ofQueries=*/true);
    qBounds = create<TileBoundsOp>(qTags);

    // What a ring passes on: K, V, and the tags if no formula gives them.
    Values own = {moveKeys(op.getKMutable(), kRowDims),
                  moveKeys(op.getVMutable(), kRowDims)};
    Layout keys = roles.localKeys();
    if (op.getKvPositions() || op.getKvSegments())
      own.push_back(tags(keys, piece(keys.axes),
                         moveKeys(op.getKvPositionsMutable(), kIdDims),
                         moveKeys(op.getKvSegmentsMutable(), kIdDims)));
    offsetExchangedHeads();

    Values results = finalize(attendAll(own));
    return {moveBack(results[0], op.getOut(), kRowDims),
            moveBack(results[1], op.getLse(), kStatisticDims)};
  }

private:
  template <typename Op, typename... Args>
  Op create(Args &&...args) {
    return Op::create(builder, op.getLoc(), std::forward<Args>(args)...);
  }
  Value constant(int64_t value) {
    return create<arith::ConstantIndexOp>(value);
  }
  template <typename Op>
  Value compute(Value left, Value right) {
    return builder.createOrFold<Op>(op.getLoc(), left, right);
  }
  template <typename Op>
  Value compute(Value left, int64_t right) {
    return compute<Op>(left, constant(right));
  }
  spmd::GroupAttr group(const Axes &axes) { return site.mesh.groupAttr(axes); }

  /// This device's number along `axes`.
  Value piece(const Axes &axes) {
    return axes.empty() ? constant(0) : create<spmd::IndexOp>(group(axes));
  }

  /// The global index of this device's first item of a contiguous dimension.
  Value offset(const spmd::DimSharding &dim, int64_t size) {
    return compute<arith::MulIOp>(piece(dim.axes), dim.place(size).local());
  }

  // An operand that the op lacks is an empty range, and has a null shard.
  const spmd::Sharding &shardingOf(const MutableOperandRange &operand) {
    return site.operandShardings[operand[0].getOperandNumber()];
  }
  Value shardOf(const MutableOperandRange &operand) {
    return operand.empty() ? Value()
                           : site.operands[operand[0].getOperandNumber()];
  }

  //===--------------------------------------------------------------------===//
  // Moving tokens
  //===--------------------------------------------------------------------===//

  Value allToAll(Value value, const Axes &axes, unsigned split,
                 Order splitOrder, unsigned join, Order joinOrder,
                 int64_t joined) {
    spmd::Placement cut{sizeOf(value, split), axes.size(), splitOrder};
    Type type =
        resized(resized(value.getType(), split, cut.local()), join, joined);
    return create<spmd::AllToAllOp>(type, value, group(axes), split, splitOrder,
                                    join, joinOrder);
  }

  Value restripe(Value value, unsigned dim, const Layout &dealt) {
    return allToAll(value, dealt.axes, dim, Order::Striped, dim,
                    Order::Contiguous, dealt.local);
  }

  /// Joins the tokens of the devices along `minor`. If they exchange, each
  /// keeps only its part of the heads.
  Value pool(Value value, Dims dims, const Layout &dealt, const Axes &minor) {
    if (minor.empty())
      return value;
    int64_t tokens = dealt.pooled(minor).local;
    bool splitsHeads = dims.heads && !roles.exchange.empty();
    if (dims.tokens && splitsHeads)
      return allToAll(value, minor, *dims.heads, Order::Contiguous,
                      *dims.tokens, dealt.order, tokens);
    if (dims.tokens)
      return create<spmd::AllGatherOp>(
          resized(value.getType(), *dims.tokens, tokens), value, group(minor),
          *dims.tokens, dealt.order);
    if (splitsHeads)
      return create<spmd::SliceOp>(
          resized(value.getType(), *dims.heads, roles.localHeads()), value,
          group(minor), *dims.heads);
    return value;
  }

  Value moveQueries(const MutableOperandRange &operand, Dims dims) {
    Value value = shardOf(operand);
    if (!value)
      return value;
    if (dims.tokens) {
      spmd::Sharding wanted = shardingOf(operand);
      wanted[*dims.tokens] = roles.queries;
      value = spmd::reshard(builder, op.getLoc(), site.mesh, value,
                            operand[0].get().getType(), shardingOf(operand),
                            wanted);
      if (roles.restripesQueries)
        value = restripe(value, *dims.tokens, roles.dealtQueries());
    }
    return pool(value, dims, roles.dealtQueries(), roles.poolsQueries);
  }

  /// A bias or mask goes with the queries, along the dimensions that it has.
  Value moveScores(const MutableOperandRange &operand) {
    Dims dims;
    if (!operand.empty() && sizeOf(operand[0].get(), 2) == n.queries)
      dims.tokens = 2;
    if (!operand.empty() && sizeOf(operand[0].get(), 1) == n.heads)
      dims.heads = 1;
    return moveQueries(operand, dims);
  }

  Value moveKeys(const MutableOperandRange &operand, Dims dims) {
    Value value = shardOf(operand);
    if (!value)
      return value;
    if (roles.restripesKeys)
      value = restripe(value, *dims.tokens, roles.dealtKeys());
    if (dims.heads && needsSpreading())
      value = spreadHeads(value);
    return pool(value, dims, roles.dealtKeys(), roles.gather + roles.exchange);
  }

  /// Whether equal runs of the KV heads would not serve the exchanged queries.
  bool needsSpreading() {
    int64_t kvHeads = sizeOf(shardOf(op.getKMutable()), kHeadDim);
    return !roles.exchange.empty() && n.heads > 0 &&
           (shardingOf(op.getKMutable())[kHeadDim] != roles.heads ||
            llvm::divideCeilSigned(kvHeads, roles.exchange.size()) *
                    n.group() !=
                roles.localHeads());
  }

  Value spreadHeads(Value value) {
    int64_t shard = roles.heads.place(n.heads).local();
    int64_t each = roles.localHeads();
    int64_t width = 1;
    for (int64_t base = 0; base < n.heads; base += shard) {
      int64_t end = std::min(base + shard, n.heads);
      for (int64_t first = base; first < end; first += each)
        width = std::max(width, (std::min(first + each, end) - 1) / n.group() -
                                    first / n.group() + 1);
    }
    int64_t pieces = roles.exchange.size();
    return create<SpreadHeadsOp>(
        resized(value.getType(), kHeadDim, pieces * width), value, headOffset,
        kvHeadOffset, pieces, each, n.group());
  }

  /// After an exchange the first KV head here is that of the first query head.
  void offsetExchangedHeads() {
    if (roles.exchange.empty())
      return;
    headOffset = compute<arith::AddIOp>(
        headOffset,
        compute<arith::MulIOp>(piece(roles.exchange), roles.localHeads()));
    kvHeadOffset = compute<arith::FloorDivSIOp>(headOffset, n.group());
  }

  /// The inverse of `moveQueries`, for the shard of `result`.
  Value moveBack(Value value, Value result, Dims dims) {
    Layout dealt = roles.dealtQueries();
    unsigned tokens = *dims.tokens;
    if (!roles.exchange.empty())
      value = allToAll(value, roles.exchange, tokens, dealt.order, *dims.heads,
                       Order::Contiguous, roles.heads.place(n.heads).local());
    if (roles.restripesQueries)
      value = allToAll(value, dealt.axes, tokens, Order::Contiguous, tokens,
                       Order::Striped, roles.queries.place(n.queries).local());
    spmd::Sharding held = spmd::replicated(result.getType());
    held[kBatchDim] = roles.batch;
    held[*dims.heads] = roles.heads;
    spmd::Sharding wanted = held;
    held[tokens] = roles.queries;
    wanted[tokens] = site.factors[kQueries];
    return spmd::reshard(builder, op.getLoc(), site.mesh, value,
                         result.getType(), held, wanted);
  }

  //===--------------------------------------------------------------------===//
  // Attending
  //===--------------------------------------------------------------------===//

  Value tags(const Layout &layout, Value number, Value positions = {},
             Value segments = {}, bool ofQueries = false) {
    Value limits = ofQueries && positions ? Value() : lengths;
    int64_t rows = positions || segments || limits ? sizeOf(q, kBatchDim) : 1;
    return create<TagsOp>(
        RankedTensorType::get({rows, 3, layout.local}, builder.getI32Type()),
        number, positions, segments, limits, layout.size, layout.axes.size(),
        layout.chunk, layout.order == Order::Zigzag, layout.block,
        layout.paddedBlock, ofQueries && !positions ? n.keys - n.queries : 0,
        ofQueries && limits ? builder.getI64IntegerAttr(n.keys)
                            : IntegerAttr());
  }

  /// Adds the keys that device `owner` started with to `partial`, if any.
  Values attend(const Values &held, Value owner, ValueRange partial) {
    Value kvTags = held.size() > 2 ? held[2] : tags(roles.localKeys(), owner);
    Value kvBounds = create<TileBoundsOp>(kvTags);
    Sizes local = Sizes::of(q, held[0], held[1]);
    auto accType =
        RankedTensorType::get(local.outputShape(), builder.getF32Type());
    Type rowType = accType.clone(local.rowShape());
    auto step = create<PartialAttentionOp>(
        accType, rowType, rowType, q, held[0], held[1], qTags, kvTags, qBounds,
        kvBounds, batchOffset, headOffset, kvHeadOffset, partial, bias, mask,
        shardOf(op.getAlibiSlopesMutable()), op.getCausalAttr(),
        op.getWindowAttr(), op.getSoftcapAttr(),
        builder.getF32FloatAttr(op.getScaleOrDefault()),
        builder.getI64IntegerAttr(n.group()));
    IRMapping mapping;
    op.getScoreMod().cloneInto(&step.getScoreMod(), mapping);
    op.getMaskMod().cloneInto(&step.getMaskMod(), mapping);
    return step->getResults();
  }

  Values passOn(const Values &held, int64_t shift) {
    return llvm::map_to_vector(held, [&](Value value) -> Value {
      return create<spmd::PermuteOp>(value.getType(), value,
                                     group(roles.rotate), shift, !ring.wraps);
    });
  }

  /// Attends to the keys that have come `step` steps in direction `shift`.
  Values attendStep(const Values &held, Value step, int64_t shift,
                    const Values &partial) {
    int64_t members = roles.rotate.size();
    Value owner = compute<arith::SubIOp>(piece(roles.rotate),
                                         compute<arith::MulIOp>(step, shift));
    if (ring.wraps) {
      Value laps = compute<arith::FloorDivSIOp>(owner, members);
      return attend(
          held,
          compute<arith::SubIOp>(owner, compute<arith::MulIOp>(laps, members)),
          partial);
    }
    Value exists = shift > 0 ? create<arith::CmpIOp>(arith::CmpIPredicate::sge,
                                                     owner, constant(0))
                             : create<arith::CmpIOp>(arith::CmpIPredicate::slt,
                                                     owner, constant(members));
    return create<scf::IfOp>(
               exists,
               [&](OpBuilder &, Location) {
                 create<scf::YieldOp>(attend(held, owner, partial));
               },
               [&](OpBuilder &, Location) { create<scf::YieldOp>(partial); })
        ->getResults();
  }

  /// Takes `2 * turns` steps from step 1, in a loop that keeps a long ring's
  /// program short. Two steps a turn let two buffers alternate.
  void loopSteps(Values &next, Values &partial, int64_t turns, int64_t shift) {
    size_t count = next.size();
    auto turn = [&](OpBuilder &, Location, Value step, ValueRange carried) {
      Values first(carried.take_front(count));
      Values second = passOn(first, shift);
      Values sums =
          attendStep(first, step, shift, Values(carried.drop_front(count)));
      Values third = passOn(second, shift);
      third.append(
          attendStep(second, compute<arith::AddIOp>(step, 1), shift, sums));
      create<scf::YieldOp>(third);
    };
    next.append(partial);
    Value one = constant(1);
    Value end = constant(1 + 2 * turns);
    ValueRange results =
        create<scf::ForOp>(one, end, constant(2), next, turn)->getResults();
    next = results.take_front(count);
    partial = results.drop_front(count);
  }

  /// Each transfer is issued before the step that it is to hide behind.
  Values attendAll(const Values &own) {
    Values next;
    if (ring.steps() > 0)
      next = passOn(own, ring.forward > 0 ? 1 : -1);
    Values partial = attend(own, piece(roles.localKeys().axes), {});
    for (auto [steps, shift] :
         {std::pair(ring.forward, 1), std::pair(ring.backward, -1)}) {
      int64_t step = 1;
      if (int64_t turns = (steps - 1) / 2; turns > 1) {
        loopSteps(next, partial, turns, shift);
        step += 2 * turns;
      }
      for (; step <= steps; ++step) {
        Values held = next;
        if (step < steps)
          next = passOn(held, shift);
        else if (shift > 0 && ring.backward > 0)
          next = passOn(own, -1);
        partial = attendStep(held, constant(step), shift, partial);
      }
    }
    return partial;
  }

  /// Stacks the partials of the devices that kept their keys: all of each, or
  /// where they pooled their queries, the rows that are this device's.
  Value stack(Value part, Dims dims) {
    int64_t rows = sizeOf(part, kBatchDim) * roles.keep.size();
    if (roles.poolsQueries.empty())
      return create<spmd::AllGatherOp>(resized(part.getType(), kBatchDim, rows),
                                       part, group(roles.keep), kBatchDim);
    return allToAll(part, roles.keep, *dims.tokens, roles.queries.order,
                    kBatchDim, Order::Contiguous, rows);
  }

  Values finalize(Values partial) {
    if (!roles.keep.empty())
      partial = {stack(partial[0], kRowDims), stack(partial[1], kStatisticDims),
                 stack(partial[2], kStatisticDims)};
    int64_t batch = sizeOf(q, kBatchDim);
    Value sinks = shardOf(op.getSinksMutable());
    return create<FinalizeOp>(
               resized(partial[0].getType(), kBatchDim, batch)
                   .clone(op.getOut().getType().getElementType()),
               resized(partial[1].getType(), kBatchDim, batch), partial[0],
               partial[1], partial[2], sinks, sinks ? headOffset : Value(),
               roles.keep.size())
        ->getResults();
  }

  AttentionOp op;
  const spmd::PartitionSite &site;
  OpBuilder &builder;
  Roles roles;
  Sizes n;
  Ring ring = roles.ring();
  /// What every step on this device reads.
  Value q, qTags, qBounds, bias, mask, lengths;
  Value batchOffset, headOffset, kvHeadOffset;
};

} // namespace

Values buildLocalAttention(AttentionOp op, const spmd::PartitionSite &site) {
  return LocalAttention(op, site).build();
}

} // namespace meshattn::attn
