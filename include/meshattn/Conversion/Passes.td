//===- Passes.td - Conversions to the exec dialect ------------------------===//

#ifndef MESHATTN_CONVERSION_PASSES_TD
#define MESHATTN_CONVERSION_PASSES_TD

include "mlir/Pass/PassBase.td"

defvar ExecDialects = ["::meshattn::exec::ExecDialect",
                       "::mlir::arith::ArithDialect",
                       "::mlir::tensor::TensorDialect"];

def ConvertAttnToExecPass : Pass<"convert-attn-to-exec", "::mlir::ModuleOp"> {
  let summary = "Picks a kernel for each per-device attention op";
  let description = [{
    A partial and the `attn.finalize` that is its only user become one launch, so
    the partial is never stored. Ops that need the same code share a kernel. A
    head size above 256 takes two launches, with the scores stored between them.

    ```mlir
    %acc, %max, %sum = attn.partial_attention %q, %k, %v ...
    %out, %lse = attn.finalize %acc, %max, %sum ...
    // become
    %r:2 = exec.launch "attn.partial_attention" @forward_... ins(q = %q ...) outs(out = ..., lse = ...)
    ```
  }];
  let dependentDialects = ExecDialects;
}

def ConvertArithToExecPass : Pass<"convert-arith-to-exec", "::mlir::ModuleOp"> {
  let summary = "Picks kernels for the sums, roundings and zeros of gradients";
  let description = [{
    An op on tensors and the ops that only it uses become one launch.

    ```mlir
    %sum = arith.addf %a, %b : tensor<8xf32>
    %r = arith.truncf %sum : tensor<8xf32> to tensor<8xf16>
    // become
    %r = exec.launch "arith.truncf" @elementwise_... ins(in0 = %a ..., in1 = %b ...)
    ```
  }];
  let dependentDialects = ExecDialects;
}

def ConvertSpmdToExecPass : Pass<"convert-spmd-to-exec", "::mlir::ModuleOp"> {
  let summary = "Turns collectives along a dimension into flat ones";
  let description = [{
    A transport moves each member's piece as one run of bytes. Where the pieces
    of a tensor are not laid out like that, a `pack` or `unpack` kernel
    rearranges them.

    ```mlir
    %g = spmd.all_gather %x over <@mesh, ["cp"]> dim 1 : tensor<2x4xf32> -> tensor<2x8xf32>
    // becomes
    %p = exec.collective all_gather %x into ... -> tensor<2x2x4xf32>
    %g = exec.launch "spmd.all_gather" @unpack_... ins(source = %p ...) -> tensor<2x8xf32>
    ```
  }];
  let dependentDialects = ExecDialects;
}

#endif // MESHATTN_CONVERSION_PASSES_TD
