// Blocks stay, and as all tiles cost the same they take them in turn. One warp
// has TMA fill a ring of slabs, running on into the next tile. Two consumers
// each multiply 64 of a tile's rows, and cover each other's waits. Their sums
// leave through shared memory a piece at a time, so that the ring keeps the
// rest of it. TMA zeros and clips at the edges.
//
// Where rows are grouped, a group's last tile multiplies the rows that follow
// it too. Those are another tile's to write, so threads copy its own out.

#include "Target/Hopper/Matmul.h"

#include "Target/Gpu/Patch.h"
#include "Target/Hopper/Roles.h"
#include "Target/Hopper/Tma.h"
#include "Target/Hopper/Wgmma.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {
namespace {

constexpr Roles kRoles{/*consumers=*/2, /*producerRegisters=*/40};
constexpr int64_t kTileRows = kRoles.consumers * kGroupRows;
constexpr int64_t kSlabDepth = 64, kBandTiles = 8;
/// A copy has four coordinates.
constexpr int64_t kMostBatchDims = 2;
constexpr int64_t kPiecePanels = 2;

/// Offsets in shared memory. The slabs of A are at 0.
struct Plan {
  explicit Plan(const Tuning &tuning)
      : columns(tuning.at("columns")), stages(tuning.at("stages")) {}

  int64_t b() const { return stages * kTileRows * kPanelPitch; }
  int64_t out() const { return b() + stages * columns * kPanelPitch; }
  int64_t barriers() const {
    return out() + kTileRows * kPiecePanels * kPanelPitch;
  }
  int64_t bytes() const { return barriers() + Pipeline::bytesOf(stages); }

  int64_t columns, stages;
};

/// The first of an operand's slabs, as it lies in memory.
SwizzledTile slabAt(Pointer start, Type type, int64_t count, bool isAcross) {
  return {start, type, isAcross ? kSlabDepth : count,
          isAcross ? count : kSlabDepth};
}

/// A tile's work, in i32.
struct Job {
  /// In `out`.
  Origin origin;
  Expr depth;
  /// Where rows are grouped, which group, and how many rows it has from here.
  Expr group = {}, rows = {};
};

class Block {
public:
  Block(const Entry &entry, const MatmulConfig &config, const Plan &plan)
      : emit(entry.block.emitter()), entry(entry), config(config), plan(plan),
        grid{emit.i64(kTileRows), emit.i64(plan.columns), kBandTiles},
        a(slabAt(entry.scratch, config.a, kTileRows, config.aTransposed)),
        b(slabAt(entry.scratch + plan.b(), config.b, plan.columns,
                 !config.bTransposed)),
        ring(entry.scratch + plan.barriers(), plan.stages) {}

  void run() const {
    kRoles.run(
        entry, [&] { ring.initialize(1, kRoles.consumerWarps()); },
        [&](const Producer &own) {
          emit.when(own.warp == 0, [&] { produce(); });
        },
        [&](const Consumer &own) { consume(own); });
  }

private:
  Tma mapOf(StringRef name) const { return {entry.arguments[name]}; }
  bool isGrouped() const { return config.grouped == MatmulConfig::Grouped::M; }

  Job jobOf(Expr tile) const {
    Type i32 = emit.getI32Type();
    MatmulPlace place = placeOf(config, entry.arguments, grid, tile);
    place.repeats.resize(kMostBatchDims, emit.i32(0));
    Job job{{place.repeats[1], place.repeats[0], place.down * kTileRows,
             place.across * plan.columns},
            entry.arguments["k"].to(i32)};
    if (!isGrouped())
      return job;
    auto [group, hasGroup, first, count] = rowsOfSlot(
        entry.arguments, place.down.to(emit.getI64Type()), grid.rows);
    job.origin.token = uniform(first.to(i32));
    job.depth = uniform(select(hasGroup & (count > 0), job.depth, 0));
    job.group = uniform(group.to(i32));
    job.rows = uniform(count.to(i32));
    return job;
  }

  /// `body` takes the ring's cursor too, and returns the cursor after it.
  void forEachTile(function_ref<Expr(Job, Expr)> body) const {
    Type i32 = emit.getI32Type();
    auto turn = [&](Expr tile, const Exprs &cursor) -> Exprs {
      return {body(jobOf(tile), cursor[0])};
    };
    Expr tiles = tilesDown(config, entry.arguments, grid.rows) *
                 ceilDiv(entry.arguments["n"], plan.columns);
    for (const std::string &name : config.repeats())
      tiles = tiles * entry.arguments[name];
    emit.loop(entry.block, tiles.to(i32), entry.blocks, emit.i32(0), turn);
  }

  void produce() const {
    forEachTile([&](Job job, Expr first) {
      const Origin &tile = job.origin;
      auto turn = [&](Expr step, const Exprs &cursor) -> Exprs {
        auto load = [&](StringRef map, const SwizzledTile &slabs, Expr matrix,
                        Expr item, bool isAcross) {
          mapOf(map).load(slabs[ring.stage(cursor[0])],
                          {tile.batch, matrix, isAcross ? step : item,
                           isAcross ? item : step},
                          ring.full(cursor[0]));
        };
        ring.acquire(cursor[0]);
        load("a_map", a, tile.head, tile.token, config.aTransposed);
        load("b_map", b, isGrouped() ? job.group : tile.head,
             *tile.column.expr(), !config.bTransposed);
        ring.commit(cursor[0]);
        return {ring.next(cursor[0])};
      };
      return emit.loop(0, job.depth, kSlabDepth, first, turn)[0];
    });
  }

  void consume(const Consumer &own) const {
    Patch patch(own.own, kGroupRows, plan.columns);
    Fragment zeros = patch.zeros();
    Expr row = own.group * kGroupRows;
    auto turn = [&](Expr, Exprs held) {
      Expr cursor = held.pop_back_val();
      SwizzledTile left = a[ring.stage(cursor)], right = b[ring.stage(cursor)];
      ring.wait(cursor);
      held = Product(config.aTransposed
                         ? transposed(left.sliceColumns(row, kGroupRows))
                         : Factor(left.sliceRows(row, kGroupRows)),
                     config.bTransposed ? transposed(right) : Factor(right),
                     zeros.with(held))
                 .await()
                 .values();
      ring.release(cursor);
      held.push_back(ring.next(cursor));
      return held;
    };
    forEachTile([&](Job job, Expr cursor) {
      Exprs held = zeros.values();
      held.push_back(cursor);
      held = emit.loop(0, job.depth, kSlabDepth, held, turn);
      job.origin.token = job.origin.token + row;
      if (isGrouped())
        job.rows = job.rows - row;
      store(own, patch, zeros.with(held), job);
      return held.back();
    });
    awaitStores(emit);
  }

  void store(const Consumer &own, const Patch &patch, const Fragment &sums,
             Job job) const {
    Origin &origin = job.origin;
    int64_t width = kPiecePanels * panelWidth(config.out);
    SwizzledTile piece = SwizzledTile(entry.scratch + plan.out(), config.out,
                                      kGroupRows, width)[own.group];
    NamedBarrier group{own.group + 1, kGroupThreads};
    Expr leads = uniform(own.own.thread) == 0;
    for (int64_t first = 0; first < plan.columns; first += width) {
      Fragment part(sums.rows(), heldColumns(width),
                    [&](unsigned row, unsigned column) {
                      return sums.at(row, heldColumns(first) + column);
                    });
      awaitStores(emit);
      group.arriveAndWait();
      if (config.out.isF32()) {
        for (unsigned row = 0; row < part.rows(); ++row)
          for (unsigned index = 0; index < part.columns(); index += 2)
            piece
                .at(patch.row(), patch.column(), patch.rowOffset(row),
                    patch.columnOffset(index))
                .store(0, pairAt(part, row, index), 2 * sizeof(float));
      } else {
        piece.store(own.own, PackedTile::of(part, config.out));
      }
      fenceAsyncProxy(emit);
      group.arriveAndWait();
      auto storeWhole = [&] {
        emit.when(leads, [&] { mapOf("out_map").store(piece, origin); });
      };
      if (isGrouped())
        emit.when(job.rows >= kGroupRows, storeWhole,
                  [&] { copyRows(own.own, piece, width, job); });
      else
        storeWhole();
      origin.column = origin.column + emit.i32(width);
    }
  }

  void copyRows(Team team, const SwizzledTile &piece, int64_t width,
                const Job &job) const {
    Type i64 = emit.getI64Type();
    Pointer out = entry.arguments.buffer("out", config.out);
    emit.loop(team.thread, max(job.rows, 0) * width, team.size, [&](Expr at) {
      Expr row = at / width, column = at % width;
      Expr across = (column + job.origin.column).to(i64);
      emit.when(across < entry.arguments["n"], [&] {
        Expr down = (job.origin.token + row).to(i64);
        out.store(down * entry.arguments["out_m_stride"] + across,
                  piece.at(row, column, 0, 0).load());
      });
    });
    keepLastLoopRolled(emit);
  }

  Emitter &emit;
  const Entry &entry;
  const MatmulConfig &config;
  const Plan &plan;
  MatmulGrid grid;
  SwizzledTile a, b;
  Pipeline ring;
};

class MatmulKernel final : public Kernel {
public:
  MatmulKernel(const MatmulConfig &config, const Tuning &tuning)
      : config(config), plan(tuning), suffix(suffixOf(tuning)) {}

  std::string name() const override { return config.name() + "_sm90" + suffix; }

  std::vector<Parameter> parameters() const override {
    std::vector<Parameter> all = config.parameters();
    for (const char *name : {"a_map", "b_map", "out_map"})
      all.push_back({name, Parameter::Kind::TensorMap});
    return all;
  }

  std::vector<TensorMap> tensorMaps(IntegerLookup integer) const override {
    return {config.aTransposed
                ? mapOf(integer, "a", config.a, "k", "m", kSlabDepth)
                : mapOf(integer, "a", config.a, "m", "k", kTileRows),
            config.bTransposed
                ? mapOf(integer, "b", config.b, "n", "k", plan.columns)
                : mapOf(integer, "b", config.b, "k", "n", kSlabDepth),
            mapOf(integer, "out", config.out, "m", "n", kGroupRows)};
  }

  Resources resources(const Target &) const override {
    return {static_cast<unsigned>(kRoles.threads()),
            static_cast<unsigned>(plan.bytes()),
            /*blocksPerMultiprocessor=*/1};
  }

  int64_t blockCount(const Target &, IntegerLookup integer) const override {
    return config.blockCount(integer, kTileRows, plan.columns);
  }

  OwningOpRef<ModuleOp> generate(MLIRContext *context,
                                 const Target &target) const override {
    return buildKernel(context, *this, resources(target),
                       [&](Emitter &, const Entry &entry) {
                         Block(entry, config, plan).run();
                       });
  }

private:
  /// A map starts where its buffer does, and its rows are contiguous. For any
  /// other matrix this gives one of no columns, which is not addressable.
  TensorMap mapOf(IntegerLookup integer, StringRef buffer, Type element,
                  StringRef rows, StringRef columns, int64_t boxRows) const {
    auto stride = [&](StringRef size) {
      return integer((buffer + "_" + size + "_stride").str());
    };
    bool fits = stride(columns) == 1 &&
                (buffer == "out" || integer((buffer + "_offset").str()) == 0);
    TensorMap map{buffer.str(),
                  element,
                  {{fits ? integer(columns) : 0, 1, panelWidth(element)},
                   {integer(rows), stride(rows), boxRows}},
                  kPanelPitch};
    for (const std::string &name : config.repeats())
      map.dimensions.push_back({integer(name), stride(name), 1});
    if (config.grouped == MatmulConfig::Grouped::M && buffer == "b")
      map.dimensions.push_back({integer("groups"), integer("group_stride"), 1});
    map.dimensions.resize(2 + kMostBatchDims, {1, stride(rows), 1});
    return map;
  }

  MatmulConfig config;
  Plan plan;
  std::string suffix;
};

} // namespace

std::vector<Tuning> matmulTunings(const MatmulConfig &config) {
  if (config.a != config.b || bytesOf(config.a) != 2 || config.fewRows ||
      config.grouped == MatmulConfig::Grouped::K ||
      config.batchDims > kMostBatchDims)
    return {};
  return {{{"columns", 256}, {"stages", 4}}, {{"columns", 128}, {"stages", 6}}};
}

std::unique_ptr<Kernel> getMatmul(const MatmulConfig &config,
                                  const Tuning &tuning,
                                  ErrorEmitter emitError) {
  constexpr int64_t kMostStages = 16;
  Plan plan(tuning);
  auto refuse = [&] {
    return emitError() << config.name() << " cannot take this tuning: ";
  };
  if (plan.columns != 128 && plan.columns != 256)
    refuse() << "'columns' must be 128 or 256";
  else if (plan.stages < 1 || plan.stages > kMostStages ||
           plan.bytes() > kSharedCapacity)
    refuse() << "'stages' must be at least 1, and fit in " << kSharedCapacity
             << " bytes of shared memory";
  else
    return std::make_unique<MatmulKernel>(config, tuning);
  return nullptr;
}

} // namespace meshattn::kernels::gpu::hopper
