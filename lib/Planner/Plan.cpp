#include "meshattn/Planner/Plan.h"

#include "Planner/Work.h"
#include "meshattn/Dialect/Attn/IR/Attn.h"
#include "meshattn/Dialect/Attn/Transforms/Partition.h"
#include "meshattn/Dialect/Exec/IR/Exec.h"
#include "meshattn/Dialect/Spmd/IR/Shardable.h"
#include "meshattn/Dialect/Spmd/Transforms/Annotations.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace meshattn {

static std::string describe(Location location) {
  auto place = location->findInstanceOf<FileLineColLoc>();
  if (!place)
    return "an unknown place";
  return llvm::formatv("{0}:{1}", place.getFilename().getValue(),
                       place.getLine());
}

static std::string describe(spmd::GroupAttr group) {
  return llvm::join(llvm::map_range(group.getAxes(),
                                    [](spmd::AxisAttr axis) -> std::string {
                                      if (axis.getSize() == 0)
                                        return axis.getName().str();
                                      return llvm::formatv(
                                          "{0}:({1}){2}", axis.getName(),
                                          axis.getMajor(), axis.getSize());
                                    }),
                    " x ");
}

static std::string describeBytes(int64_t bytes) {
  if (bytes < 1024)
    return llvm::formatv("{0} B", bytes);
  auto amount = static_cast<double>(bytes) / 1024;
  StringRef prefixes = "KMGTPE";
  while (amount >= 1024) {
    amount /= 1024;
    prefixes = prefixes.drop_front();
  }
  return llvm::formatv("{0:f1} {1}iB", amount, prefixes.front());
}

void Plan::describeAttention(func::FuncOp global) {
  spmd::Mesh grid = spmd::Mesh::of(global);
  for (auto op : global.getOps<attn::AttentionOp>()) {
    spmd::Sharding factors =
        cast<spmd::ShardableOpInterface>(*op).getShardingRule().assign(
            spmd::writtenShardings(grid, op));
    SmallVector<std::string> splits;
    for (auto [factor, name] :
         {std::pair(attn::kBatch, "batch"),
          std::pair(attn::kQueries, "queries"), std::pair(attn::kKeys, "keys"),
          std::pair(attn::kHeads, "heads")})
      if (!factors[factor].axes.empty())
        splits.push_back(std::string(name) + " over " +
                         describe(grid.groupAttr(factors[factor].axes)));
    attn::Sizes n = attn::Sizes::of(op.getQ(), op.getK(), op.getV());
    spmd::Placement batch = factors[attn::kBatch].place(n.batch);
    spmd::Placement heads = factors[attn::kHeads].place(n.heads);
    spmd::Placement queries = factors[attn::kQueries].place(n.queries);
    Work work =
        Work::of(queries, n.keys,
                 {.last = op.getCausal() ? n.keys - n.queries : Reach::kFar});
    double pairs = work.total * static_cast<double>(n.batch * n.heads);
    double busiest =
        work.busiest *
        static_cast<double>(batch.local() * heads.local() * batch.devices *
                            heads.devices * queries.devices);
    attention.push_back(
        {.location = describe(op.getLoc()),
         .strategy = "all_gather",
         .order = spmd::stringifyOrder(factors[attn::kQueries].order).str(),
         .split = splits.empty() ? "nothing" : llvm::join(splits, ", "),
         .flops = 2 * pairs * static_cast<double>(n.headSize + n.valueSize),
         .imbalance = pairs > 0 ? busiest / pairs : 1});
  }
}

void Plan::describeCommands(func::FuncOp planned) {
  spmd::Mesh grid = spmd::Mesh::of(planned);
  devices = grid.size();
  mesh = llvm::join(llvm::map_range(grid.axes(),
                                    [](spmd::MeshAxisAttr axis) -> std::string {
                                      return llvm::formatv("{0}={1}",
                                                           axis.getName(),
                                                           axis.getSize());
                                    }),
                    " x ");
  workspaceBytes = exec::workspaceBytes(planned);
  planned.walk([&](exec::CollectiveOp op) {
    collectives.push_back({exec::stringifyCollectiveKind(op.getKind()).str(),
                           describe(op.getGroup()), op.getBytesSent()});
  });
}

double Plan::flops() const {
  double total = 0;
  for (const AttentionPlan &op : attention)
    total += op.flops;
  return total;
}

double Plan::imbalance() const {
  double worst = 1;
  for (const AttentionPlan &op : attention)
    worst = std::max(worst, op.imbalance);
  return worst;
}

int64_t Plan::bytesSent() const {
  int64_t total = 0;
  for (const CollectivePlan &op : collectives)
    total += op.bytesSent;
  return total;
}

std::string Plan::toText() const {
  std::string text;
  llvm::raw_string_ostream out(text);
  if (devices == 1)
    out << "one device\n";
  else
    out << devices << " devices: " << mesh << "\n";
  for (const AttentionPlan &op : attention)
    out << "attention at " << op.location << "\n  splits    " << op.split
        << "\n  strategy  " << op.strategy << ", " << op.order << " order\n";
  for (const CollectivePlan &op : collectives)
    out << op.kind << " over " << op.group << " sends "
        << describeBytes(op.bytesSent) << "\n";
  out << "each device sends " << describeBytes(bytesSent()) << " and needs "
      << describeBytes(workspaceBytes) << " of workspace\n";
  return text;
}

llvm::json::Value Plan::toJson() const {
  using llvm::json::Object;
  llvm::json::Array ops;
  for (const AttentionPlan &op : attention)
    ops.push_back(Object{{"location", llvm::json::fixUTF8(op.location)},
                         {"strategy", op.strategy},
                         {"order", op.order},
                         {"flops", op.flops}});
  llvm::json::Array messages;
  for (const CollectivePlan &op : collectives)
    messages.push_back(Object{{"kind", op.kind},
                              {"group", llvm::json::fixUTF8(op.group)},
                              {"bytes_sent", op.bytesSent}});
  return Object{{"devices", devices},
                {"workspace_bytes", workspaceBytes},
                {"bytes_sent", bytesSent()},
                {"flops", flops()},
                {"imbalance", imbalance()},
                {"attention", std::move(ops)},
                {"collectives", std::move(messages)}};
}

} // namespace meshattn
