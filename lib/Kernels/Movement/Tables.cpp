// `constant` writes out a tensor that its image holds, `lookup` copies the row
// that each id names, and `add_rows` is the transpose of that.

#include "Kernels/Parallel.h"
#include "Target/Gpu/Entry.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/xxhash.h"

#include <numeric>

using namespace mlir;

namespace meshattn::kernels {
namespace {

class Constant final : public ParallelKernel {
public:
  Constant(DenseElementsAttr value, int64_t bytes)
      : ParallelKernel(std::gcd(bytes, kAlignment)), value(value),
        unit(std::gcd(bytes, kAlignment)), units(bytes / unit) {}
  std::string name() const override {
    return llvm::formatv("constant_{0:x-16}", llvm::xxh3_64bits(contents()));
  }
  std::vector<Parameter> parameters() const override {
    return signature({}, {"target"}, {});
  }

private:
  static constexpr int64_t kAlignment = 16;

  std::string contents() const {
    if (!value.getElementType().isInteger(1)) {
      std::string bytes;
      while (std::ssize(bytes) < units * unit)
        bytes.append(value.getRawData().begin(), value.getRawData().end());
      return bytes;
    }
    auto flags = value.getValues<bool>();
    return {flags.begin(), flags.end()};
  }

  Exprs extents(const Arguments &arguments) const override {
    return {arguments["target"].emitter().i64(units)};
  }
  int64_t itemCount(IntegerLookup) const override { return units; }

  void emitRun(Emitter &emit, const Arguments &arguments, ArrayRef<Expr>,
               const Span &span) const override {
    Expr target = arguments["target"];
    Operation *module = SymbolTable::getNearestSymbolTable(
        target.value().getParentBlock()->getParentOp());
    auto outside = OpBuilder::atBlockBegin(&module->getRegion(0).front());
    auto table = LLVM::GlobalOp::create(
        outside, emit.getLoc(),
        LLVM::LLVMArrayType::get(emit.getI8Type(), units * unit),
        /*isConstant=*/true, LLVM::Linkage::Internal, "table",
        emit.getStringAttr(contents()), kAlignment,
        cast<LLVM::LLVMPointerType>(target.type()).getAddressSpace());
    span.copy(target, emit.wrap(LLVM::AddressOfOp::create(emit, table)), unit,
              emit.i64(units));
  }

  DenseElementsAttr value;
  int64_t unit, units;
};

/// The row of the local table that an id names, and whether it names one.
struct NamedRow {
  NamedRow(const Arguments &arguments, Type ids, Expr index) {
    Expr first = arguments["first"];
    Expr id = arguments.buffer("ids", ids).load(index).to(first.type());
    row = id - first;
    isHere = (id >= max(first, 0)) &
             (id < min(first + arguments["rows"], arguments["total_rows"]));
    isPastTable = id >= arguments["total_rows"];
  }

  Expr row, isHere, isPastTable;
};

std::vector<Parameter> lookupSignature() {
  return signature({"source", "ids"}, {"target"},
                   {"outer", "inner", "first", "rows", "total_rows"});
}

class Lookup final : public ParallelKernel {
public:
  Lookup(Type ids, unsigned unit)
      : ParallelKernel(unit), ids(ids), unit(unit) {}
  std::string name() const override {
    return llvm::formatv("lookup_{0}_{1}", ids, unit);
  }
  std::vector<Parameter> parameters() const override {
    return lookupSignature();
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["outer"], arguments["inner"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("outer") * integer("inner");
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Expr inner = arguments["inner"];
    auto at = [&](StringRef buffer, Expr row) {
      return (arguments.buffer(buffer, emit.getI8Type()) + row * inner * unit)
          .address;
    };
    NamedRow named(arguments, ids, coordinates[0]);
    // All ones are a NaN in every float type.
    span.copy(at("target", coordinates[0]), at("source", named.row), unit,
              select(named.isHere, inner, 0), named.isPastTable);
  }

  Type ids;
  unsigned unit;
};

/// The table's rows are dealt out to a few groups. A task or warp owns some
/// columns of one group, and adds its rows as it meets them among the ids. So
/// nothing is sorted or atomic, and each sum is taken in the order of the ids.
class AddRows final : public ParallelKernel {
public:
  AddRows(Type ids, Type type)
      : ParallelKernel(kTaskBytes / kTaskItems, Owner::Warp), ids(ids),
        type(type) {}
  std::string name() const override {
    return llvm::formatv("add_rows_{0}_{1}", ids, type);
  }
  std::vector<Parameter> parameters() const override {
    return lookupSignature();
  }

private:
  static constexpr int64_t kGroups = 64;
  /// An item is this many columns, and a CPU task this many items.
  static constexpr int64_t kAddedColumns = 128, kTaskItems = 8;

  Exprs extents(const Arguments &arguments) const override {
    Expr inner = arguments["inner"];
    return {inner.emitter().i64(kGroups), ceilDiv(inner, kAddedColumns)};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return kGroups * llvm::divideCeilSigned(integer("inner"), kAddedColumns);
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Type f32 = emit.getF32Type();
    Expr inner = arguments["inner"];
    auto addColumns = [&](const Span &columns) {
      span.forEachWhere(
          arguments["outer"],
          [&](Expr index) {
            NamedRow named(arguments, ids, index);
            return named.isHere &
                   ((named.row & (kGroups - 1)) == coordinates[0]);
          },
          [&](Expr index) {
            Pointer source = arguments.buffer("source", type) + index * inner;
            Pointer sums = arguments.buffer("target", f32) +
                           NamedRow(arguments, ids, index).row * inner;
            columns.below(inner).forEachVector([&](Expr at, int64_t lanes) {
              Expr sum = sums.load(at, lanes);
              sums.store(at, sum + source.load(at, lanes).to(f32));
            });
          });
    };
    if (std::optional stretch = span.stretch())
      return addColumns(
          {stretch->first * kAddedColumns, stretch->second * kAddedColumns});
    span.forEach([&](Expr item) {
      Expr first = item * kAddedColumns;
      addColumns({first + *span.warpLane(), first + kAddedColumns,
                  emit.i64(gpu::kWarpSize)});
    });
  }

  Type ids, type;
};

} // namespace

std::unique_ptr<Kernel> ConstantOp::getKernel() {
  auto value = cast<DenseElementsAttr>(getValue());
  int64_t bytes = std::max(value.getType().getElementTypeBitWidth() / 8, 1U);
  return std::make_unique<Constant>(value, bytes * value.getNumElements());
}

std::unique_ptr<Kernel> LookupOp::getKernel() {
  return std::make_unique<Lookup>(getIds(), getUnit());
}

std::unique_ptr<Kernel> AddRowsOp::getKernel() {
  return std::make_unique<AddRows>(getIds(), getType());
}

} // namespace meshattn::kernels
