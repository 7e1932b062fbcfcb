//===- Passes.td - From values to buffers and code ------------------------===//

#ifndef MESHATTN_DIALECT_EXEC_TRANSFORMS_PASSES_TD
#define MESHATTN_DIALECT_EXEC_TRANSFORMS_PASSES_TD

include "mlir/Pass/PassBase.td"

def BufferizePass : Pass<"exec-bufferize", "::mlir::ModuleOp"> {
  let summary = "Turns tensors into memrefs";
  let description = [{
    One-shot bufferization, with dense buffers throughout. An argument may be
    written only if a result aliases it.

    ```mlir
    %e = tensor.empty() : tensor<8xf32>
    %y = exec.collective all_gather %x into %e over ...
    // becomes
    %e = memref.alloc() : memref<8xf32>
    exec.collective all_gather %x into %e over ...
    ```
  }];
  let dependentDialects = ["::mlir::bufferization::BufferizationDialect",
                           "::mlir::memref::MemRefDialect"];
}

def PlanBuffersPass : Pass<"exec-plan-buffers", "::mlir::ModuleOp"> {
  let summary = "Places every buffer in a result, an argument or the workspace";
  let description = [{
    A returned buffer becomes the caller's result buffer, or the argument that
    the result aliases if that is no longer needed; otherwise it is copied there
    at the end. The other buffers share one workspace, where two overlap only if
    they are never live together.

    ```mlir
    %a = memref.alloc() : memref<8xf32>
    %b = memref.alloc() : memref<8xf32>
    // become, where %b is returned,
    %a = exec.workspace at 0 : memref<8xf32>
    %b = exec.result 0 : memref<8xf32>
    ```
  }];
  let dependentDialects = ["::meshattn::exec::ExecDialect",
                           "::mlir::memref::MemRefDialect"];
}

def GenerateKernelsPass : Pass<"exec-generate-kernels", "::mlir::ModuleOp"> {
  let summary = "Generates the code of every declared kernel";
  let description = [{
    ```mlir
    exec.kernel @bounds {kind = "bounds"}
    // becomes
    exec.kernel @bounds {kind = "bounds"} code { builtin.module { ... } }
    ```
  }];
  let options = [
    Option<"target", "target", "std::string", "\"cpu\"", "cpu, sm_80 or sm_90">,
    Option<"processor", "cpu", "std::string", "",
           "An LLVM processor name; the default is the host">
  ];
}

#endif // MESHATTN_DIALECT_EXEC_TRANSFORMS_PASSES_TD
