// `constant` writes out a tensor that its image holds, `lookup` copies the row
// that each id names, and `add_rows` is the transpose of that.

#include "Kernels/Grid.h"
#include "llvm/Support/xxhash.h"

#include <numeric>

using namespace mlir;

namespace meshattn::kernels {

static std::string bytesOf(DenseElementsAttr value) {
  if (value.getElementType().isInteger(1)) {
    auto flags = value.getValues<bool>();
    return {flags.begin(), flags.end()};
  }
  std::string bytes;
  for (int64_t copies = value.isSplat() ? value.size() : 1; copies > 0;
       --copies)
    bytes.append(value.getRawData().begin(), value.getRawData().end());
  return bytes;
}

Kernel ConstantOp::getKernel() {
  auto value = cast<DenseElementsAttr>(getValue());
  std::string bytes = bytesOf(value);
  int64_t unit = std::gcd(bytes.size(), 16), units = bytes.size() / unit;
  auto extents = [=](const Arguments &arguments) {
    return Exprs{arguments.emitter().i64(units)};
  };
  auto program = [=](const Arguments &arguments, Point point) {
    Emitter &emit = arguments.emitter();
    Expr target = arguments["target"];
    Expr table = emit.make<tile::TableOp>(target.type(), bytesOf(value));
    tile::CopyOp::create(emit, table, target, point.coordinates[0], Value(),
                         emit.i64(units), emit.boolean(false), unit);
  };
  return gridKernel(
      *this, llvm::formatv("constant_{0:x-16}", llvm::xxh3_64bits(bytes)),
      {{}, {"target"}, {}}, extents, program, unit);
}

namespace {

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

} // namespace

static Signature lookupSignature() {
  return Signature({"source", "ids"}, {"target"},
                   {"outer", "inner", "first", "rows", "total_rows"});
}

Kernel LookupOp::getKernel() {
  int64_t unit = getUnit();
  auto program = [=, ids = getIds()](const Arguments &arguments, Point point) {
    NamedRow id(arguments, ids, point[0]);
    // All ones are a NaN in every float type.
    point.copyRow(arguments, unit, id.row, point[0],
                  select(id.isHere, arguments["inner"], 0), id.isPastTable);
  };
  return gridKernel(*this, joinWords("lookup", getIds(), unit),
                    lookupSignature(), sizes({"outer", "inner"}), program,
                    unit);
}

/// The table's rows are dealt out to a few groups. An item is a column of one
/// group, and adds its rows as it meets them among the ids. So nothing is
/// sorted or atomic, and each sum is taken in the order of the ids.
Kernel AddRowsOp::getKernel() {
  static constexpr int64_t kGroups = 64, kTypicalColumnBytes = 128;
  auto extents = [](const Arguments &arguments) {
    return Exprs{arguments.emitter().i64(kGroups), arguments["inner"]};
  };
  auto program = [ids = getIds(), type = getType()](const Arguments &arguments,
                                                    Point point) {
    Emitter &emit = arguments.emitter();
    auto isInGroup = [&](Expr index) {
      NamedRow id(arguments, ids, index);
      return id.isHere & ((id.row & (kGroups - 1)) == point[0]);
    };
    auto addRow = [&](Expr index, Expr) {
      Pointer terms = rowOf(arguments, "source", type, index);
      Pointer sums = rowOf(arguments, "target", emit.getF32Type(),
                           NamedRow(arguments, ids, index).row);
      point.forRows([&](Expr columns) {
        Expr earlier = sums.load(columns);
        sums.store(columns, addWidened(terms.load(columns), earlier));
      });
    };
    visit(emit.i64(0), arguments["outer"], isInGroup, addRow, /*ordered=*/true);
  };
  return gridKernel(*this, joinWords("add_rows", getIds(), getType()),
                    lookupSignature(), extents, program, kTypicalColumnBytes);
}

} // namespace meshattn::kernels
