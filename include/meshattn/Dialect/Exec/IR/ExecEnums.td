//===- ExecEnums.td - Enumerations of the exec dialect --------------------===//

#ifndef MESHATTN_DIALECT_EXEC_IR_EXECENUMS_TD
#define MESHATTN_DIALECT_EXEC_IR_EXECENUMS_TD

include "mlir/IR/EnumAttr.td"

def Exec_CollectiveKind : I32EnumAttr<"CollectiveKind", "kind of collective", [
    I32EnumAttrCase<"AllGather", 0, "all_gather">,
    I32EnumAttrCase<"AllReduce", 1, "all_reduce">,
    I32EnumAttrCase<"ReduceScatter", 2, "reduce_scatter">,
    I32EnumAttrCase<"AllToAll", 3, "all_to_all">,
    I32EnumAttrCase<"Permute", 4, "permute">]> {
  let cppNamespace = "::meshattn::exec";
}

#endif // MESHATTN_DIALECT_EXEC_IR_EXECENUMS_TD
