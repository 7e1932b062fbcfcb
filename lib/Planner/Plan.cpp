#include "meshattn/Planner/Plan.h"

#include "Planner/Describe.h"
#include "meshattn/Dialect/Exec/IR/Exec.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace meshattn {

std::string describe(spmd::GroupAttr group) {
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

std::string describeBytes(int64_t bytes) {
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

int64_t timesRun(Operation *op) {
  int64_t count = 1;
  for (auto loop = op->getParentOfType<scf::ForOp>(); loop;
       loop = loop->getParentOfType<scf::ForOp>())
    if (std::optional<APInt> turns = loop.getStaticTripCount())
      count *= turns->getSExtValue();
  return count;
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
    CollectivePlan next{exec::stringifyCollectiveKind(op.getKind()).str(),
                        describe(op.getGroup()), 0, 0};
    if (collectives.empty() || collectives.back().kind != next.kind ||
        collectives.back().group != next.group)
      collectives.push_back(next);
    collectives.back().count += timesRun(op);
    collectives.back().bytesSent += timesRun(op) * op.getBytesSent();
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
    worst = std::max(worst, op.chosen.imbalance);
  return worst;
}

int64_t Plan::bytesSent() const {
  int64_t total = 0;
  for (const CollectivePlan &op : collectives)
    total += op.bytesSent;
  return total;
}

static void print(llvm::raw_ostream &out, const AttentionPlan &op) {
  out << "attention";
  if (op.hasBackward)
    out << (op.hasForward ? " and its gradient" : "'s gradient");
  out << " at " << op.location << "\n  splits    " << op.split
      << "\n  strategy  " << op.chosen.strategy << ", " << op.chosen.order
      << " order";
  if (!op.chosen.roles.empty())
    out << ": " << op.chosen.roles;
  out << (op.isFused ? "\n" : "\n  kernels   unfused\n");
  if (op.candidates.size() < 2)
    return;
  constexpr const char *kRow =
      "  {0,-10} {1,-10} {2,10} {3,10} {4,9} {5,12}  {6}\n";
  out << llvm::formatv(kRow, "candidate", "order", "sends", "workspace",
                       "imbalance", "predicted", "verdict");
  for (const Candidate &row : op.candidates)
    out << llvm::formatv(
        kRow, row.strategy, row.order, describeBytes(row.bytesSent),
        describeBytes(row.workspaceBytes),
        llvm::formatv("{0:f3}", row.imbalance),
        llvm::formatv("{0:f3} ms", row.seconds * 1e3),
        row.strategy == "hybrid" ? row.verdict + " (" + row.roles + ")"
                                 : row.verdict);
}

static llvm::json::Object asObject(const Candidate &candidate) {
  return llvm::json::Object{{"strategy", candidate.strategy},
                            {"order", candidate.order},
                            {"roles", llvm::json::fixUTF8(candidate.roles)},
                            {"ring_steps", candidate.ringSteps},
                            {"imbalance", candidate.imbalance},
                            {"seconds", candidate.seconds}};
}

static llvm::json::Object asObject(const AttentionPlan &op) {
  llvm::json::Array candidates;
  for (const Candidate &candidate : op.candidates) {
    llvm::json::Object row = asObject(candidate);
    row["bytes_sent"] = candidate.bytesSent;
    row["workspace_bytes"] = candidate.workspaceBytes;
    row["verdict"] = candidate.verdict;
    candidates.push_back(std::move(row));
  }
  llvm::json::Object object = asObject(op.chosen);
  object["location"] = llvm::json::fixUTF8(op.location);
  object["flops"] = op.flops;
  object["forward"] = op.hasForward;
  object["backward"] = op.hasBackward;
  object["fused"] = op.isFused;
  object["candidates"] = std::move(candidates);
  return object;
}

std::string Plan::toText() const {
  std::string text;
  llvm::raw_string_ostream out(text);
  if (devices == 1)
    out << "one device\n";
  else
    out << devices << " devices: " << mesh << "\n";
  for (const AttentionPlan &op : attention)
    print(out, op);
  for (const CollectivePlan &op : collectives)
    out << op.count << " x " << op.kind << " over " << op.group << " sends "
        << describeBytes(op.bytesSent) << "\n";
  out << "each device sends " << describeBytes(bytesSent()) << " and needs "
      << describeBytes(workspaceBytes) << " of workspace\n";
  return text;
}

llvm::json::Value Plan::toJson() const {
  using llvm::json::Object;
  llvm::json::Array ops;
  for (const AttentionPlan &op : attention)
    ops.push_back(asObject(op));
  llvm::json::Array messages;
  for (const CollectivePlan &op : collectives)
    messages.push_back(Object{{"kind", op.kind},
                              {"group", llvm::json::fixUTF8(op.group)},
                              {"count", op.count},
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
