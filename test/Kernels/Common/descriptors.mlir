// RUN: meshattn-opt %s --split-input-file --verify-diagnostics

exec.kernel @tags {kind = "tags", positions = true, segments = false, lengths = "queries"}
exec.kernel @spread {kind = "spread", unit = 16}
exec.kernel @merge {kind = "merge", type = bf16, sinks = true}
exec.kernel @scores {kind = "scores", type = f16, head_size = 257, value_size = 1000,
                     causal = true, accumulates = false, finalizes = false}

// -----

// expected-error @+1 {{needs a 'kind' among tags, bounds, pack, unpack, spread, combine, merge, forward, scores, mix,}}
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
exec.kernel @fill {kind = "elementwise",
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

// expected-error @+1 {{a backward kernel has no 'sinks'}}
exec.kernel @k {kind = "score_grads", type = f16, head_size = 8, value_size = 8, causal = true, sinks = true}

// -----

// expected-error @+1 {{'function' must be a string}}
exec.kernel @k {kind = "elementwise"}

// -----

// expected-error @+1 {{'function' must be a one-block function with one result}}
exec.kernel @k {kind = "elementwise", function = "func.func @f(%x: f32) { return }"}

// -----

// expected-error @+1 {{'function' must take and return f32, f16 or bf16}}
exec.kernel @k {kind = "elementwise", function = "func.func @f(%x: i32) -> i32 { return %x : i32 }"}

// -----

// expected-error @+1 {{'function' cannot use the type f64}}
exec.kernel @k {kind = "elementwise", function = "func.func @f(%x: f64) -> f64 { return %x : f64 }"}

// -----

// expected-error @+1 {{'function' cannot choose a rounding mode}}
exec.kernel @k {kind = "elementwise",
  function = "func.func @f(%x: f32) -> f16 { %0 = arith.truncf %x downward : f32 to f16 return %0 : f16 }"}
