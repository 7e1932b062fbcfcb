// RUN: meshattn-opt %s --split-input-file --verify-diagnostics

exec.kernel @tags {kind = "tags", positions = true, segments = false, lengths = "queries"}
exec.kernel @spread {kind = "spread", unit = 16}
exec.kernel @merge {kind = "merge", type = bf16, sinks = true}
exec.kernel @scores {kind = "scores", type = f16, head_size = 257, value_size = 1000,
                     causal = true, accumulates = false, finalizes = false}

// -----

// expected-error @+1 {{needs a 'kind' among tags, bounds, pack, unpack, spread, combine, merge,}}
exec.kernel @k {kind = "blend"}

// -----

// expected-error @+1 {{needs 'positions' to be true or false}}
exec.kernel @k {kind = "tags", positions = 3}

// -----

// expected-error @+1 {{needs 'segments' to be true or false}}
exec.kernel @k {kind = "tags", segments = "yes"}

// -----

// expected-error @+1 {{needs 'lengths' to be "queries" or "keys"}}
exec.kernel @k {kind = "tags", lengths = "values"}

// -----

// expected-error @+1 {{needs 'lengths' to be "queries" or "keys"}}
exec.kernel @k {kind = "tags", lengths = true}

// -----

// expected-error @+1 {{needs a 'unit' of 1, 2, 4, 8 or 16 bytes}}
exec.kernel @k {kind = "spread", unit = 12}

// -----

// expected-error @+1 {{needs a 'type' of f32, f16 or bf16}}
exec.kernel @k {kind = "merge", type = i32}

// -----

// expected-error @+1 {{needs 'sinks' to be true or false}}
exec.kernel @k {kind = "merge", type = f32, sinks = f32}

// -----

// expected-error @+1 {{makes a partial, and needs 'finalizes' to be false}}
exec.kernel @k {kind = "mix", type = f16, head_size = 320, value_size = 320,
                causal = false, accumulates = false, finalizes = true}

// -----

// expected-error @+1 {{'head_size' must be a positive integer}}
exec.kernel @k {kind = "scores", type = f16, head_size = 0, value_size = 320,
                causal = false, accumulates = false, finalizes = false}

// -----

exec.kernel @delta {kind = "delta", type = bf16, dlse = true}
exec.kernel @fold {kind = "fold"}
exec.kernel @sums {kind = "head_sums", sinks = true}
exec.kernel @fill {kind = "map", type = f16, kept = 1,
                   function = "func.func @f() -> f16 { %0 = arith.constant 0.0 : f16 return %0 : f16 }"}
exec.kernel @keys {kind = "key_grads", type = f16, head_size = 257, value_size = 1000, causal = true}

// -----

// expected-error @+1 {{needs a 'type' of f32, f16 or bf16}}
exec.kernel @k {kind = "delta"}

// -----

// expected-error @+1 {{needs 'dlse' to be true or false}}
exec.kernel @k {kind = "delta", type = f32, dlse = 1}

// -----

// expected-error @+1 {{needs 'sinks' to be true or false}}
exec.kernel @k {kind = "head_sums", sinks = 1}

// -----

// expected-error @+1 {{needs a 'bias'}}
exec.kernel @k {kind = "bias_grad", type = f16, head_size = 8, value_size = 8, causal = true}

// -----

// expected-error @+1 {{a backward kernel has no 'finalizes'}}
exec.kernel @k {kind = "score_grads", type = f16, head_size = 8, value_size = 8, causal = true, finalizes = true}

// -----

// expected-error @+1 {{a map kernel needs a 'function', as a string}}
exec.kernel @k {kind = "map", type = f32, kept = 1}

// -----

// expected-error @+1 {{needs 'kept', a number of loops from 1 to 64}}
exec.kernel @k {kind = "map", type = f32, kept = 65}

// -----

// expected-error @+1 {{needs 'reduced', a number of loops}}
exec.kernel @k {kind = "row_reduce", type = f32, kept = 1}

// -----

// expected-error @+1 {{needs a 'reduction' of}}
exec.kernel @k {kind = "row_reduce", type = f32, kept = 1, reduced = 1}

// -----

// expected-error @+1 {{has no reduction to 'split'}}
exec.kernel @k {kind = "map", type = f32, kept = 1, split = true}

// -----

// expected-error @+1 {{cannot 'split' over its vector loop}}
exec.kernel @k {kind = "column_reduce", type = f32, kept = 1, reduced = 1, split = true}

// -----

// expected-error @+1 {{has a function that must be a one-block function with one result}}
exec.kernel @k {kind = "map", type = f32, kept = 1, function = "func.func @f(%x: f32) { return }"}

// -----

// expected-error @+1 {{has a function whose result is not of its 'type'}}
exec.kernel @k {kind = "map", type = i32, kept = 1,
  function = "func.func @f(%x: f32) -> f32 { return %x : f32 }"}

// -----

// expected-error @+1 {{has a function that cannot use the type f64}}
exec.kernel @k {kind = "map", type = f32, kept = 1,
  function = "func.func @f(%x: f64) -> f64 { return %x : f64 }"}

// -----

// expected-error @+1 {{has a function that cannot choose a rounding mode}}
exec.kernel @k {kind = "map", type = f32, kept = 1,
  function = "func.func @f(%x: f32) -> f16 { %0 = arith.truncf %x downward : f32 to f16 return %0 : f16 }"}

// -----

// expected-error @+1 {{needs an 'access' with one of the letters}}
exec.kernel @k {kind = "map", type = f32, kept = 1, access = "x",
  function = "func.func @f(%x: f32) -> f32 { return %x : f32 }"}

// -----

// expected-error @+1 {{has a counter or a parameter that is no i64}}
exec.kernel @k {kind = "map", type = f32, kept = 1, access = "i",
  function = "func.func @f(%x: f32) -> f32 { return %x : f32 }"}

// -----

// expected-error @+1 {{can read its target only in a map}}
exec.kernel @k {kind = "row_reduce", type = f32, kept = 1, reduced = 1, reduction = "sum", access = "t",
  function = "func.func @f(%x: f32) -> f32 { return %x : f32 }"}

// -----

// expected-error @+1 {{reads 8 values in 64 loops, which takes more than the limit of 512 parameters}}
exec.kernel @k {kind = "map", type = i8, kept = 64, access = "cccccccc",
  function = "func.func @f(%a: i8, %b: i8, %c: i8, %d: i8, %e: i8, %f: i8, %g: i8, %h: i8) -> i8 { return %a : i8 }"}

// -----

// expected-error @+1 {{a constant kernel needs a 'value'}}
exec.kernel @k {kind = "constant", value = dense<1.0> : tensor<2xf64>}

// -----

// expected-error @+1 {{needs 'ids' to be i32 or i64}}
exec.kernel @k {kind = "lookup", ids = i8, unit = 4}

// -----

exec.kernel @decode {kind = "decode", type = bf16, head_size = 576, value_size = 512, causal = true,
                     quantized = true, paged = true, strided = false}

// -----

// expected-error @+1 {{a decode kernel's 'paged' must be true or false}}
exec.kernel @k {kind = "decode", type = bf16, head_size = 64, value_size = 64, causal = true, paged = 16}

// -----

// expected-error @+1 {{a decode kernel has no 'finalizes'}}
exec.kernel @k {kind = "decode", type = bf16, head_size = 64, value_size = 64, causal = true, finalizes = true}

// -----

// expected-error @+1 {{'quantized'}}
exec.kernel @k {kind = "append", type = f16, quantized = 1}

// -----

// expected-error @+1 {{'strided'}}
exec.kernel @k {kind = "advance", strided = true}
