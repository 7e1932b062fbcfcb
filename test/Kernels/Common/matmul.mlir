// RUN: meshattn-opt %s --split-input-file --verify-diagnostics

exec.kernel @plain {kind = "matmul", a_type = bf16, b_type = i8, type = f32, a_transposed = false,
                    b_transposed = true, few_rows = true, batch_dims = 3}
exec.kernel @grouped {kind = "matmul", a_type = f32, b_type = f32, type = f16, grouped = "k"}

// -----

// expected-error @+1 {{a matmul kernel's 'a_type' must be f32, f16, bf16 or i8}}
exec.kernel @k {kind = "matmul", b_type = f32, type = f32}

// -----

// expected-error @+1 {{a matmul kernel's 'b_type' must be f32, f16, bf16 or i8}}
exec.kernel @k {kind = "matmul", a_type = f32, b_type = i32, type = f32}

// -----

// expected-error @+1 {{a matmul kernel's 'type' must be f32, f16 or bf16}}
exec.kernel @k {kind = "matmul", a_type = i8, b_type = i8, type = i8}

// -----

// expected-error @+1 {{a matmul kernel's 'grouped' must be "m" or "k"}}
exec.kernel @k {kind = "matmul", a_type = f32, b_type = f32, type = f32, grouped = true}

// -----

// expected-error @+1 {{a matmul kernel's 'batch_dims' must be absent if it is grouped}}
exec.kernel @k {kind = "matmul", a_type = f32, b_type = f32, type = f32, grouped = "m", batch_dims = 1}

// -----

// expected-error @+1 {{a matmul kernel's 'batch_dims' must be at most 32}}
exec.kernel @k {kind = "matmul", a_type = f32, b_type = f32, type = f32, batch_dims = 33}

// -----

// expected-error @+1 {{a matmul kernel has no 'transposed'}}
exec.kernel @k {kind = "matmul", a_type = f32, b_type = f32, type = f32, transposed = true}
