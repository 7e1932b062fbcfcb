//===- Passes.td - What the compiler asks of a program --------------------===//

#ifndef MESHATTN_COMPILER_PASSES_TD
#define MESHATTN_COMPILER_PASSES_TD

include "mlir/Pass/PassBase.td"

def SelectEntryPass : Pass<"meshattn-select-entry", "::mlir::ModuleOp"> {
  let summary = "Makes `@main` the only public function";
  let description = [{
    It is an error if there is none, or if an artifact cannot hold its signature.

    ```mlir
    func.func @layer(...)
    func.func @main(...)
    // become
    func.func private @layer(...)
    func.func @main(...)
    ```
  }];
}

def VerifyCompilablePass : Pass<"meshattn-verify-compilable", "::mlir::ModuleOp"> {
  let summary = "Refuses an op that has no kernel, or a tensor past the limits";
  let description = [{
    It checks `@main`, whose calls have been inlined.
  }];
}

#endif // MESHATTN_COMPILER_PASSES_TD
