// Every loop of a contraction has a stride in each of its three tensors, and
// loops whose strides line up in all three act as one. The longest such axis of
// each operand's own is m or n, and any others count as batch, so only the
// summed loops can fail to fit. An operand in which those do not line up is
// copied into an order where they do.
//
// A small result has too few tiles to share out, so a long depth is then cut
// into groups, whose products a second launch adds up in order.

#include "Conversion/Contraction.h"

#include "Conversion/Traversal.h"
#include "meshattn/Kernels/Kernel.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace meshattn {
namespace {

/// A tensor as the loops see it, in elements.
struct View : Strided {
  View(Value tensor, AffineMap map)
      : Strided(of(tensor).indexed(map)), tensor(tensor), map(map) {}

  Value tensor;
  AffineMap map;
};

/// One or more loops, with their stride in each tensor.
struct Axis {
  Size size = 1, a = 0, b = 0, out = 0;
};

/// What a launch multiplies.
struct Product {
  /// The same, with the operands' roles exchanged.
  Product swapped() const {
    Product other{b, a, n, m, k, batch};
    for (Axis *axis : {&other.m, &other.n, &other.k})
      std::swap(axis->a, axis->b);
    for (Axis &axis : other.batch)
      std::swap(axis.a, axis.b);
    return other;
  }
  bool suitsFewRows() const { return k.b == 1 || n.b == 1; }

  View a, b;
  Axis m, n, k;
  SmallVector<Axis> batch;
};

/// How many groups its depth is cut into, by the sizes alone.
int64_t partsOf(const Product &product) {
  constexpr int64_t kLongestSide = 256, kMostResults = 128 * 128;
  constexpr int64_t kLeastSteps = 512, kMostParts = 16, kLeastWork = 1 << 24;
  const auto &[a, b, m, n, k, batch] = product;
  if (!batch.empty() || !m.size.isConstant() || !n.size.isConstant() ||
      !k.size.isConstant())
    return 1;
  int64_t rows = m.size.fixed(), columns = n.size.fixed();
  int64_t steps = k.size.fixed();
  // Reading a factor takes as long as multiplying it by some rows.
  if (std::max(rows, columns) > kLongestSide || rows * columns > kMostResults ||
      steps < 4 * kLeastSteps || steps > INT32_MAX / 2 ||
      (rows + 16) * (columns + 16) * steps < kLeastWork)
    return 1;
  return std::min<int64_t>(llvm::bit_floor<uint64_t>(steps / kLeastSteps),
                           kMostParts);
}

using Loops = SmallVector<unsigned>;

class Contraction {
public:
  explicit Contraction(const loops::Nest &nest)
      : nest(nest), builder(nest.op),
        a(nest.inputs[0].tensor(), nest.inputs[0].map),
        b(nest.inputs[1].tensor(), nest.inputs[1].map),
        out(nest.result(),
            mapTo(select([&](unsigned loop) { return loop < nest.rank(); }))) {}

  LogicalResult replace(KernelTable &table);

private:
  Loops select(function_ref<bool(unsigned)> holds) const {
    return llvm::filter_to_vector(llvm::seq<unsigned>(nest.sizes.size()),
                                  holds);
  }
  AffineMap mapTo(ArrayRef<unsigned> loops) const {
    return AffineMap::getMultiDimMapWithTargets(nest.sizes.size(), loops,
                                                nest.op->getContext());
  }

  bool linesUp(const View &view, ArrayRef<unsigned> loops) const;
  SmallVector<Axis> join(ArrayRef<unsigned> loops) const;
  View rearranged(const View &view, ArrayRef<unsigned> summed);
  Axis takeDepth();
  Axis takeOwn(const View &other);
  Value launch(KernelTable &table, const Product &product, bool hasFewRows,
               Value destination);
  Value choose(Size rows, Value few, Value many);
  Value cutDepth(int64_t steps);
  Value addParts(KernelTable &table, Value products, Value destination);

  const loops::Nest &nest;
  OpBuilder builder;
  View a, b, out;
  SmallVector<Axis> batch;
  int64_t parts = 1;
};

bool Contraction::linesUp(const View &view, ArrayRef<unsigned> loops) const {
  for (size_t i = 1; i < loops.size(); ++i)
    if (view.strides[loops[i - 1]] !=
        view.strides[loops[i]] * nest.sizes[loops[i]])
      return false;
  return true;
}

SmallVector<Axis> Contraction::join(ArrayRef<unsigned> loops) const {
  SmallVector<Axis> axes;
  for (auto [index, loop] : llvm::enumerate(loops)) {
    Size size = nest.sizes[loop];
    if (index > 0 && llvm::all_of(ArrayRef{&a, &b, &out}, [&](auto *view) {
          return linesUp(*view, loops.slice(index - 1, 2));
        }))
      size *= axes.pop_back_val().size;
    axes.push_back({size, a.strides[loop], b.strides[loop], out.strides[loop]});
  }
  return axes;
}

/// A dense copy, whose last dimensions are the `summed` loops.
View Contraction::rearranged(const View &view, ArrayRef<unsigned> summed) {
  Loops kept = select([&](unsigned loop) {
    return loop < nest.rank() && view.map.isFunctionOfDim(loop);
  });
  llvm::append_range(kept, summed);
  loops::NestBuilder copy(builder, nest.op->getLoc(),
                          applyPermutationMap<Size>(mapTo(kept), nest.sizes));
  AffineMap map =
      view.map.compose(inverseAndBroadcastProjectedPermutation(mapTo(kept)));
  return {copy.finish(copy.read(view.tensor, map)), mapTo(kept)};
}

/// Sums in the order of the larger operand, or else of the one that allows it.
Axis Contraction::takeDepth() {
  Loops summed = select([&](unsigned loop) {
    return loop >= nest.rank() && nest.sizes[loop] != 1;
  });
  if (llvm::is_contained(nest.sizes, 0))
    return {.size = 0};
  auto bits = [](const View &view) {
    auto type = cast<ShapedType>(view.tensor.getType());
    return productOf(shapeOf(type)).typical() * type.getElementTypeBitWidth();
  };
  std::array views{&a, &b};
  if (bits(a) < bits(b))
    std::swap(views[0], views[1]);
  for (const View *view : views) {
    llvm::sort(summed, [&](unsigned left, unsigned right) {
      return std::pair(-magnitudeOf(view->strides[left]), left) <
             std::pair(-magnitudeOf(view->strides[right]), right);
    });
    if (linesUp(*view, summed))
      break;
  }
  for (View *view : views)
    if (!linesUp(*view, summed))
      *view = rearranged(*view, summed);
  return summed.empty() ? Axis() : join(summed).front();
}

/// Returns one of the axes that `other` lacks, and adds the rest to the batch.
Axis Contraction::takeOwn(const View &other) {
  SmallVector<Axis> axes = join(select([&](unsigned loop) {
    return nest.sizes[loop] != 1 && !other.map.isFunctionOfDim(loop);
  }));
  if (axes.empty())
    return {};
  // Without its contiguous axis, a tensor moves an element at a time.
  auto *best = llvm::max_element(axes, [](const Axis &left, const Axis &right) {
    auto merit = [](const Axis &axis) {
      bool isContiguous = axis.a == 1 || axis.b == 1 || axis.out == 1;
      return std::pair(isContiguous && axis.size.typical() > kernels::kFewRows,
                       axis.size.typical());
    };
    return merit(left) < merit(right);
  });
  Axis own = *best;
  axes.erase(best);
  llvm::append_range(batch, axes);
  return own;
}

LogicalResult Contraction::replace(KernelTable &table) {
  Axis k = takeDepth();
  batch = join(select([&](unsigned loop) {
    return loop < nest.rank() && nest.sizes[loop] != 1 &&
           a.map.isFunctionOfDim(loop) && b.map.isFunctionOfDim(loop);
  }));
  Axis m = takeOwn(b), n = takeOwn(a);
  Product given{a, b, m, n, k, batch};
  Value destination =
      createDestination(builder, out.tensor, {a.buffer, b.buffer});
  Value whole = destination;
  if (parts = partsOf(given); parts > 1)
    destination = createDestination(
        builder, nest.op->getLoc(),
        tensorOf({parts, m.size * n.size}, builder.getF32Type()));
  // The kernel wants m to be the short axis, or else n to be contiguous.
  auto length = [](const Axis &axis) {
    return std::pair(!axis.size.isAtMost(kernels::kFewRows),
                     axis.size.typical());
  };
  Product shortFirst = length(n) < length(m) ? given.swapped() : given;
  Value result;
  if (shortFirst.m.size.isAtMost(kernels::kFewRows)) {
    result = launch(table, shortFirst, shortFirst.suitsFewRows(), destination);
  } else {
    result = launch(table,
                    magnitudeOf(m.out) < magnitudeOf(n.out) ? given.swapped()
                                                            : given,
                    /*hasFewRows=*/false, destination);
    if (shortFirst.m.size.isConstant())
      shortFirst = shortFirst.swapped();
    Size rows = shortFirst.m.size;
    if (result && shortFirst.suitsFewRows() &&
        !Size(kernels::kFewRows + 1).isAtMost(rows))
      if (Value few =
              launch(table, shortFirst, /*hasFewRows=*/true, destination))
        result = choose(rows, few, result);
  }
  if (result && parts > 1)
    result = addParts(table, result, whole);
  if (result)
    out.tensor.replaceAllUsesWith(result);
  return success(result != nullptr);
}

/// Runs one of the two launches that give these, by the run-time number of
/// rows.
Value Contraction::choose(Size rows, Value few, Value many) {
  Location location = nest.op->getLoc();
  Value count = buildSize(builder, location, rows);
  Value isFew =
      arith::CmpIOp::create(builder, location, arith::CmpIPredicate::sle, count,
                            buildSize(builder, location, kernels::kFewRows));
  auto choice = scf::IfOp::create(builder, location, few.getType(), isFew,
                                  /*withElseRegion=*/true);
  for (auto [branch, result] :
       {std::pair{choice.thenBlock(), few}, {choice.elseBlock(), many}}) {
    auto inside = OpBuilder::atBlockEnd(branch);
    result.getDefiningOp()->moveBefore(
        scf::YieldOp::create(inside, location, result));
  }
  return choice.getResult(0);
}

/// Where each group starts, at a whole vector. The kernel clamps the last.
Value Contraction::cutDepth(int64_t steps) {
  int64_t each = llvm::divideCeilSigned(steps, parts * 32) * 32;
  auto offsets = llvm::map_to_vector(llvm::seq(parts + 1), [&](int64_t part) {
    return static_cast<int32_t>(part * each);
  });
  return arith::ConstantOp::create(builder, nest.op->getLoc(),
                                   builder.getI32TensorAttr(offsets));
}

Value Contraction::addParts(KernelTable &table, Value products,
                            Value destination) {
  Size results = sizeOf(products, 1);
  Block identity;
  buildIdentity(identity, nest.op->getLoc(), builder.getF32Type());
  return Traversal{
      {results, parts},
      /*rank=*/1,
      loops::Combiner::Sum,
      {{Traversal::Source::Kind::Tensor, {products, {1, results}}}},
      {destination, {1}}}
      .launch(table, nest.op, identity);
}

/// Null after a diagnostic.
Value Contraction::launch(KernelTable &table, const Product &product,
                          bool hasFewRows, Value destination) {
  const auto &[a, b, m, n, k, batch] = product;
  Launch launch(table, nest.op, "matmul");
  for (auto [name, tensor] : {std::pair<StringRef, Value>{"a_type", a.tensor},
                              {"b_type", b.tensor},
                              {"type", destination}})
    launch.specialize(name, TypeAttr::get(getElementTypeOrSelf(tensor)));
  launch.input("a", a.buffer).input("b", b.buffer);
  if (parts > 1)
    launch
        .specialize("grouped",
                    builder.getAttr<kernels::GroupedAttr>(kernels::Grouped::K))
        .input("offsets", cutDepth(k.size.fixed()))
        .scalar("groups", parts)
        .scalar("group_stride", m.size * n.size);
  launch.enable("few_rows", hasFewRows);
  if (m.a == 1 && k.a != 1)
    launch.enable("a_transposed");
  if (k.b == 1 && n.b != 1)
    launch.enable("b_transposed");
  if (!batch.empty())
    launch.specialize("batch_dims",
                      builder.getI64IntegerAttr(std::ssize(batch)));
  for (auto [dim, axis] : llvm::enumerate(batch))
    launch.scalar("batch" + Twine(dim), axis.size)
        .scalar("a_batch" + Twine(dim) + "_stride", axis.a)
        .scalar("b_batch" + Twine(dim) + "_stride", axis.b)
        .scalar("out_batch" + Twine(dim) + "_stride", axis.out);

  FailureOr<ValueRange> results = launch.output("out", destination)
                                      .scalar("m", m.size)
                                      .scalar("n", n.size)
                                      .scalar("k", k.size)
                                      .scalar("a_offset", a.offset)
                                      .scalar("a_m_stride", m.a)
                                      .scalar("a_k_stride", k.a)
                                      .scalar("b_offset", b.offset)
                                      .scalar("b_k_stride", k.b)
                                      .scalar("b_n_stride", n.b)
                                      .scalar("out_m_stride", m.out)
                                      .scalar("out_n_stride", n.out)
                                      .build();
  return failed(results) ? Value() : results->front();
}

} // namespace

FailureOr<bool> convertContraction(KernelTable &table,
                                   const loops::Nest &nest) {
  if (!nest.isContraction())
    return false;
  auto isOperand = [](Type type) {
    return isa<Float32Type, Float16Type, BFloat16Type>(type) ||
           type.isSignlessInteger(8);
  };
  for (Operation &op : nest.op->getRegion(0).front())
    if (!llvm::all_of(op.getOperandTypes(), isOperand))
      return false;
  if (failed(Contraction(nest).replace(table)))
    return failure();
  nest.op->erase();
  return true;
}

} // namespace meshattn
