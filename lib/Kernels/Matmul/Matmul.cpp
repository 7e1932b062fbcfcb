#include "Kernels/Matmul/Matmul.h"

#include "Target/Ampere/Matmul.h"
#include "Target/Cpu/Matmul.h"
#include "Target/Hopper/Matmul.h"
#include "meshattn/Dialect/Kernel/IR/KernelOps.h"
#include "mlir/Support/DebugStringHelper.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

/// The rows before the first group, and those after the last.
constexpr int64_t kUngroupedRuns = 2;

std::string batchName(int64_t dim) { return "batch" + std::to_string(dim); }

class MatmulKernel final : public Kernel {
public:
  explicit MatmulKernel(const MatmulConfig &config) : config(config) {}

  std::string name() const override { return config.name(); }

  std::vector<Parameter> parameters() const override {
    return config.parameters();
  }

  Resources resources(const Target &target) const override {
    return target.isGpu() ? gpu::matmulResources(config)
                          : cpu::matmulResources(config, target);
  }

  int64_t blockCount(const Target &target,
                     IntegerLookup integer) const override {
    return target.isGpu() ? gpu::matmulBlockCount(config, integer)
                          : cpu::matmulBlockCount(config, integer);
  }

  std::vector<Tuning> tunings(const Target &target) const override {
    if (target.kind != Target::Kind::Sm90)
      return {};
    return gpu::hopper::matmulTunings(config);
  }

  std::unique_ptr<Kernel> tuned(const Target &, const Tuning &tuning,
                                ErrorEmitter emitError) const override {
    return gpu::hopper::getMatmul(config, tuning, emitError);
  }

  OwningOpRef<ModuleOp> generate(MLIRContext *context,
                                 const Target &target) const override {
    return target.isGpu() ? gpu::generateMatmul(context, *this, config)
                          : cpu::generateMatmul(context, *this, config, target);
  }

private:
  MatmulConfig config;
};

/// Clamped, so that no offsets lead outside a buffer.
Expr offsetOf(const Arguments &arguments, Expr group, Expr limit) {
  Pointer offsets = arguments.buffer("offsets", group.emitter().getI32Type());
  return min(max(offsets.load(group).to(limit.type()), 0), limit);
}

/// Narrows `whole` to the rows from tile `slot` to the end of its group.
void selectRows(MatmulTile &whole, const Arguments &arguments, Expr slot,
                Expr tileRows) {
  auto [group, isGrouped, first, count] = rowsOfSlot(arguments, slot, tileRows);
  whole.a = whole.a.from(first, 0);
  whole.b.first = whole.b.first + group * arguments["group_stride"];
  whole.out = whole.out.from(first, 0);
  whole.rows = count;
  whole.depth = select(isGrouped, whole.depth, 0);
}

void selectDepth(MatmulTile &whole, const Arguments &arguments, Expr group) {
  Expr first = offsetOf(arguments, group, whole.depth);
  whole.a = whole.a.from(0, first);
  whole.b = whole.b.from(first, 0);
  whole.out.first = whole.out.first + group * arguments["group_stride"];
  whole.depth = max(offsetOf(arguments, group + 1, whole.depth) - first, 0);
}

} // namespace

bool isMatmulOperand(Type type) {
  return isa<Float32Type, Float16Type, BFloat16Type>(type) ||
         type.isSignlessInteger(8);
}

std::string MatmulConfig::name() const {
  std::string text = "matmul_" + debugString(a) + (aTransposed ? "t_" : "_") +
                     debugString(b) + (bTransposed ? "t_" : "_") +
                     debugString(out) + (fewRows ? "_few" : "");
  if (batchDims > 0)
    text += "_" + batchName(batchDims);
  if (grouped != Grouped::No)
    text += grouped == Grouped::M ? "_grouped_m" : "_grouped_k";
  return text;
}

std::vector<Parameter> MatmulConfig::parameters() const {
  SmallVector<StringRef> inputs{"a", "b"}, ofGroups;
  if (grouped != Grouped::No) {
    inputs.push_back("offsets");
    ofGroups = {"groups", "group_stride"};
  }
  std::vector<Parameter> all = signature(
      inputs, {"out"},
      {"m", "n", "k", "a_offset", "a_m_stride", "a_k_stride", "b_offset",
       "b_k_stride", "b_n_stride", "out_m_stride", "out_n_stride"},
      ofGroups);
  for (int64_t dim = 0; dim < batchDims; ++dim) {
    all.push_back({batchName(dim), Parameter::Kind::Integer});
    for (const char *buffer : {"a_", "b_", "out_"})
      all.push_back(
          {buffer + batchName(dim) + "_stride", Parameter::Kind::Integer});
  }
  return all;
}

SmallVector<std::string> MatmulConfig::repeats() const {
  SmallVector<std::string> names;
  for (int64_t dim = 0; dim < batchDims; ++dim)
    names.push_back(batchName(dim));
  if (grouped == Grouped::K)
    names.push_back("groups");
  return names;
}

int64_t MatmulConfig::blockCount(IntegerLookup integer, int64_t rows,
                                 int64_t columns) const {
  int64_t count = grouped == Grouped::M
                      ? integer("m") / rows + integer("groups") + kUngroupedRuns
                      : llvm::divideCeilSigned(integer("m"), rows);
  for (const std::string &name : repeats())
    count *= integer(name);
  return count * llvm::divideCeilSigned(integer("n"), columns);
}

// Run r is group r - 1, between two runs that no group owns. Its tiles start
// at slot `start(r) / tileRows + r`, which leaves room for them however the
// runs fall, and needs no prefix sum.
SlotRows rowsOfSlot(const Arguments &arguments, Expr slot, Expr tileRows) {
  Emitter &emit = slot.emitter();
  Expr groups = arguments["groups"], m = arguments["m"];
  Exprs found = emit.loopWhile(
      {emit.i64(0), groups + kUngroupedRuns, emit.i64(0), m},
      [](const Exprs &known) { return known[0] + 1 < known[1]; },
      [&](const Exprs &known) -> Exprs {
        Expr run = (known[0] + known[1]) >> 1;
        Expr start = offsetOf(arguments, run - 1, m);
        Expr isPassed = start / tileRows + run <= slot;
        return {select(isPassed, run, known[0]),
                select(isPassed, known[1], run),
                select(isPassed, start, known[2]),
                select(isPassed, known[3], start)};
      });
  Expr run = found[0], start = found[2], end = found[3];
  Expr first = start % tileRows + (slot - run) * tileRows;
  return {run - 1, (run > 0) & (run <= groups), first, end - first};
}

Expr tilesDown(const MatmulConfig &config, const Arguments &arguments,
               Expr tileRows) {
  Expr m = arguments["m"];
  return config.grouped == Grouped::M
             ? m / tileRows + arguments["groups"] + kUngroupedRuns
             : ceilDiv(m, tileRows);
}

MatmulPlace placeOf(const MatmulConfig &config, const Arguments &arguments,
                    const MatmulGrid &grid, Expr block) {
  Expr down = tilesDown(config, arguments, grid.rows).to(block.type());
  Expr across = ceilDiv(arguments["n"], grid.columns).to(block.type());
  Expr repeat = block / (down * across), tile = block % (down * across);
  Expr bandTop = tile / (across * grid.band) * grid.band;
  Expr inBand = tile - bandTop * across;
  Expr height = min(down - bandTop, grid.band);
  MatmulPlace place{bandTop + inBand % height, inBand / height, {}};
  SmallVector<std::string> names = config.repeats();
  for (const std::string &name : llvm::reverse(names)) {
    Expr size = arguments[name].to(block.type());
    place.repeats.insert(place.repeats.begin(), repeat % size);
    repeat = repeat / size;
  }
  return place;
}

void withMatmulTile(const MatmulConfig &config, const Arguments &arguments,
                    const MatmulGrid &grid, Expr block,
                    function_ref<void(const MatmulTile &)> body) {
  Emitter &emit = block.emitter();
  MatmulTile whole{{arguments.buffer("a", config.a) + arguments["a_offset"],
                    arguments["a_m_stride"], arguments["a_k_stride"]},
                   {arguments.buffer("b", config.b) + arguments["b_offset"],
                    arguments["b_k_stride"], arguments["b_n_stride"]},
                   {arguments.buffer("out", config.out),
                    arguments["out_m_stride"], arguments["out_n_stride"]},
                   arguments["m"],
                   arguments["n"],
                   arguments["k"]};
  MatmulPlace place = placeOf(config, arguments, grid, block);
  Type i64 = emit.getI64Type();
  for (int64_t dim = 0; dim < config.batchDims; ++dim)
    for (auto [name, matrix] :
         {std::pair{"a_", &whole.a}, {"b_", &whole.b}, {"out_", &whole.out}})
      matrix->first =
          matrix->first + place.repeats[dim].to(i64) *
                              arguments[name + batchName(dim) + "_stride"];
  if (config.grouped == Grouped::K)
    selectDepth(whole, arguments, place.repeats.back().to(i64));
  Expr slot = place.down.to(i64), column = place.across.to(i64) * grid.columns;
  Expr row = slot * grid.rows;
  if (config.grouped == Grouped::M) {
    selectRows(whole, arguments, slot, grid.rows);
    row = emit.i64(0);
  }
  emit.when(row < whole.rows, [&] {
    body({whole.a.from(row, 0), whole.b.from(0, column),
          whole.out.from(row, column), min(whole.rows - row, grid.rows),
          min(whole.columns - column, grid.columns), whole.depth});
  });
}

std::unique_ptr<Kernel> MatmulOp::getKernel() {
  return std::make_unique<MatmulKernel>(MatmulConfig{
      getAType(), getBType(), getType(), getATransposed(), getBTransposed(),
      getFewRows(), static_cast<int64_t>(getBatchDims().value_or(0)),
      getGrouped()});
}

} // namespace meshattn::kernels
