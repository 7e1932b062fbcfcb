//===- Passes.td - Passes on attention ------------------------------------===//

#ifndef MESHATTN_DIALECT_ATTN_TRANSFORMS_PASSES_TD
#define MESHATTN_DIALECT_ATTN_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

def ExpandBoundsPass : Pass<"attn-expand-bounds", "::mlir::ModuleOp"> {
  let summary = "Gives each attention op the operands of its `attn.bounds`";
  let description = [{
    Shardings can then propagate to them. After partitioning, the ops that have
    the same operands and layout share one `attn.tags` and `attn.tile_bounds`.

    ```mlir
    %shared = attn.bounds segments(%ids, %ids : !ids, !ids)
    attn.attention %q, %k, %v bounds(%shared) ...
    // become
    attn.attention %q, %k, %v segments(%ids, %ids : !ids, !ids) ...
    ```
  }];
}

#endif // MESHATTN_DIALECT_ATTN_TRANSFORMS_PASSES_TD
