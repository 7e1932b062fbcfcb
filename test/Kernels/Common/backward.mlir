// RUN: meshattn-opt %s --split-input-file --verify-diagnostics

exec.kernel @all {kind = "backward", type = bf16, head_size = 256, value_size = 1, causal = true,
  window = true, softcap = true, alibi = true, bias = f16, mask = true, dropout = true,
  deterministic = true, dlse = true, bias_grad = true, alibi_grad = true}

// -----

// expected-error @+1 {{a backward kernel's 'head_size' and 'value_size' must be at most 256}}
exec.kernel @k {kind = "backward", type = f16, head_size = 257, value_size = 8, causal = true}

// -----

// expected-error @+1 {{a backward kernel's 'dropout' must be true or false}}
exec.kernel @k {kind = "backward", type = f16, head_size = 8, value_size = 8, causal = true,
  dropout = 0.1}

// -----

// expected-error @+1 {{'bias_grad' must be false unless it has a 'bias'}}
exec.kernel @k {kind = "backward", type = f16, head_size = 8, value_size = 8, causal = true,
  bias_grad = true}

// -----

// expected-error @+1 {{'alibi_grad' must be false unless 'alibi' is true}}
exec.kernel @k {kind = "backward", type = f16, head_size = 8, value_size = 8, causal = true,
  alibi_grad = true}

// -----

// expected-error @+1 {{a backward kernel has no 'sinks'}}
exec.kernel @k {kind = "backward", type = f16, head_size = 8, value_size = 8, causal = true,
  sinks = true}

// -----

// expected-error @+1 {{'writes' must be f32 or its 'type'}}
exec.kernel @k {kind = "backward", type = f16, head_size = 8, value_size = 8, causal = true,
  writes = bf16}

// -----

// expected-error @+1 {{'deterministic' must be false if it has 'writes'}}
exec.kernel @k {kind = "backward", type = f16, head_size = 8, value_size = 8, causal = true,
  writes = f32, deterministic = true}
