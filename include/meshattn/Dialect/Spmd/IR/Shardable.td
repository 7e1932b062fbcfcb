//===- Shardable.td - How an op is split over a mesh ----------------------===//

#ifndef MESHATTN_DIALECT_SPMD_IR_SHARDABLE_TD
#define MESHATTN_DIALECT_SPMD_IR_SHARDABLE_TD

include "mlir/IR/OpBase.td"

def Spmd_ShardableOpInterface : OpInterface<"ShardableOpInterface"> {
  let cppNamespace = "::meshattn::spmd";
  let description = [{
    All that propagation and partitioning know about an op. An op without this
    interface runs whole on every device.
  }];
  let methods = [
    InterfaceMethod<"Whether this op, as it is written, has a rule.",
      "bool", "hasShardingRule", (ins), "", "return true;">,
    InterfaceMethod<"Says which factor each dimension belongs to.",
      "::meshattn::spmd::ShardingRule", "getShardingRule">,
    InterfaceMethod<[{
        The axes over which a result is left as a pending sum, besides those of
        Summed factors. It is for an op whose own collectives do part of a sum.
      }],
      "::meshattn::spmd::Axes", "getPendingAxes",
      (ins "const ::meshattn::spmd::Sharding &":$factors, "unsigned":$result),
      "", "return {};">,
    InterfaceMethod<[{
        Builds one device's share of the op. Its results are sharded as the
        rule and `site.factors` say. Reports failure as a diagnostic.
      }],
      "::mlir::FailureOr<::llvm::SmallVector<::mlir::Value>>", "partition",
      (ins "const ::meshattn::spmd::PartitionSite &":$site)>
  ];
}

#endif // MESHATTN_DIALECT_SPMD_IR_SHARDABLE_TD
