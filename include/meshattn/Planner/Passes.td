//===- Passes.td - The planner as a pass ----------------------------------===//

#ifndef MESHATTN_PLANNER_PASSES_TD
#define MESHATTN_PLANNER_PASSES_TD

include "mlir/Pass/PassBase.td"

def PlanPass : Pass<"attn-plan", "::mlir::ModuleOp"> {
  let summary = "Picks each attention op's strategy and token order";
  let description = [{
    Each candidate is partitioned on the side and priced by the cost model. The
    shardings must be known.

    ```mlir
    attn.attention %q, %k, %v {causal} ...
    // becomes, for long contiguous shards,
    attn.attention %q, %k, %v {causal, restripe, strategy = "ring"} ...
    ```
  }];
  let options = [
    Option<"target", "target", "std::string", "\"cpu\"", "cpu, sm_80 or sm_90">
  ];
}

#endif // MESHATTN_PLANNER_PASSES_TD
