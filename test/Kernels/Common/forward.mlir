// RUN: meshattn-opt %s --split-input-file --verify-diagnostics

exec.kernel @all {kind = "forward", type = f16, head_size = 256, value_size = 1, causal = true,
  accumulates = true, finalizes = true, window = true, softcap = true, alibi = false, sinks = true,
  bias = bf16, mask = true,
  score_mod = "func.func @f(%s: f32, %b: i32, %h: i32, %q: i32, %k: i32) -> f32 { return %s : f32 }"}

// -----

// expected-error @+1 {{'head_size' and 'value_size' must be at most 256}}
exec.kernel @k {kind = "forward", type = f16, head_size = 8, value_size = 257, causal = true,
  accumulates = false, finalizes = true}

// -----

// expected-error @+1 {{'head_size' must be a positive integer}}
exec.kernel @k {kind = "forward", type = f16, head_size = 0}

// -----

// expected-error @+1 {{'window' must be true or false}}
exec.kernel @k {kind = "forward", type = f16, head_size = 8, value_size = 8, causal = true,
  accumulates = false, finalizes = true, window = 128}

// -----

// expected-error @+1 {{'bias' must be f32, f16 or bf16}}
exec.kernel @k {kind = "forward", type = f16, head_size = 8, value_size = 8, causal = true,
  accumulates = false, finalizes = true, bias = f64}

// -----

// expected-error @+1 {{'sinks' must be false unless it finalizes}}
exec.kernel @k {kind = "forward", type = f16, head_size = 8, value_size = 8, causal = true,
  accumulates = false, finalizes = false, sinks = true}

// -----

// expected-error @+1 {{'mask_mod' must be a string}}
exec.kernel @k {kind = "forward", type = f16, head_size = 8, value_size = 8, causal = true,
  accumulates = false, finalizes = true, mask_mod = true}

// -----

// expected-error @+1 {{'mask_mod' cannot be read: expected}}
exec.kernel @k {kind = "forward", type = f16, head_size = 8, value_size = 8, causal = true,
  accumulates = false, finalizes = true, mask_mod = "func.func @f("}

// -----

// expected-error @+1 {{'mask_mod' must be a one-block function of type (i32, i32, i32, i32) -> i1}}
exec.kernel @k {kind = "forward", type = f16, head_size = 8, value_size = 8, causal = true,
  accumulates = false, finalizes = true, mask_mod = "func.func @f(%x: i1) -> i1 { return %x : i1 }"}

// -----

// expected-error @+1 {{'score_mod' cannot use 'math.acosh'}}
exec.kernel @k {kind = "forward", type = f16, head_size = 8, value_size = 8, causal = true,
  accumulates = false, finalizes = true,
  score_mod = "func.func @f(%s: f32, %b: i32, %h: i32, %q: i32, %k: i32) -> f32 { %0 = math.acosh %s : f32 return %0 : f32 }"}

// -----

// expected-error @+1 {{'score_mod' cannot use the type i16}}
exec.kernel @k {kind = "forward", type = f16, head_size = 8, value_size = 8, causal = true,
  accumulates = false, finalizes = true,
  score_mod = "func.func @f(%s: f32, %b: i32, %h: i32, %q: i32, %k: i32) -> f32 { %0 = arith.trunci %b : i32 to i16 return %s : f32 }"}
