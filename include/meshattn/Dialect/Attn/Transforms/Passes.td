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

def ExpandMoePass : Pass<"attn-expand-moe", "::mlir::ModuleOp"> {
  let summary = "Writes out the router of each `attn.moe`";
  let description = [{
    Logits, weights and the loss become nests. A capacity that can drop no token
    needs no `attn.admit`.

    ```mlir
    %out, %loss = attn.moe %x, %router, %gate, %up, %down {capacity_factor = 1.25} ...
    // becomes
    %logits = linalg.generic ... ins(%x, %router ...
    %ids = attn.top_k %logits ...
    %kept = attn.admit %ids {experts = 8, run = 2048, capacity = 640} ...
    %weights = linalg.generic ... math.exp
    %out = attn.experts %x, %kept, %weights, %gate, %up, %down ...
    ```
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect",
                           "::mlir::linalg::LinalgDialect",
                           "::mlir::math::MathDialect",
                           "::mlir::tensor::TensorDialect"];
}

#endif // MESHATTN_DIALECT_ATTN_TRANSFORMS_PASSES_TD
