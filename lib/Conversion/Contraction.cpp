// Every loop of a contraction has a stride in each of its three tensors, and
// loops whose strides line up in all three act as one. The longest such axis of
// each operand's own is m or n, and any others count as batch, so only the
// summed loops can fail to fit. An operand in which those do not line up is
// copied into an order where they do.

#include "Conversion/Contraction.h"

#include "meshattn/Kernels/Kernel.h"
#include "mlir/Dialect/Utils/IndexingUtils.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace meshattn {
namespace {

/// A tensor as the loops see it, in elements.
struct View {
  View(Value tensor, AffineMap map)
      : tensor(tensor), map(map), strides(map.getNumDims()) {
    for (auto [written, stride] : llvm::zip_equal(
             map.getResults(),
             computeStrides(cast<ShapedType>(tensor.getType()).getShape()))) {
      auto index = *loops::LinearIndex::of(written, strides.size());
      offset += index.offset * stride;
      for (auto [sum, factor] : llvm::zip_equal(strides, index.strides))
        sum += factor * stride;
    }
  }

  Value tensor;
  AffineMap map;
  int64_t offset = 0;
  SmallVector<int64_t> strides;
};

/// One or more loops, with their stride in each tensor.
struct Axis {
  int64_t size = 1, a = 0, b = 0, out = 0;
};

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

  const loops::Nest &nest;
  OpBuilder builder;
  View a, b, out;
  SmallVector<Axis> batch;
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
    int64_t size = nest.sizes[loop];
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
                          mapTo(kept).compose(nest.sizes));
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
    return type.getNumElements() * type.getElementTypeBitWidth();
  };
  std::array views{&a, &b};
  if (bits(a) < bits(b))
    std::swap(views[0], views[1]);
  for (const View *view : views) {
    llvm::sort(summed, [&](unsigned left, unsigned right) {
      return std::pair(-std::abs(view->strides[left]), left) <
             std::pair(-std::abs(view->strides[right]), right);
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
      return std::pair(isContiguous && axis.size > kernels::kFewRows,
                       axis.size);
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
  // The kernel wants m to be the short axis, or else n to be contiguous.
  if (std::min(m.size, n.size) <= kernels::kFewRows ? n.size < m.size
                                                    : m.out < n.out) {
    std::swap(a, b);
    std::swap(m, n);
    for (Axis *axis : {&m, &n, &k})
      std::swap(axis->a, axis->b);
    for (Axis &axis : batch)
      std::swap(axis.a, axis.b);
  }

  Launch launch(table, nest.op, "matmul");
  for (auto [name, view] :
       {std::pair{"a_type", &a}, {"b_type", &b}, {"type", &out}})
    launch.specialize(name, TypeAttr::get(getElementTypeOrSelf(view->tensor)));
  if (m.size <= kernels::kFewRows && (k.b == 1 || n.b == 1))
    launch.enable("few_rows");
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
  return launch.input("a", a.tensor)
      .input("b", b.tensor)
      .output("out",
              createDestination(builder, out.tensor, {a.tensor, b.tensor}))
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
      .replace(nest.op);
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
