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
