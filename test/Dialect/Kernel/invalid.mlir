// RUN: meshattn-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{custom op 'kernel.blend' is unknown}}
kernel.blend @k

// -----

// expected-error @+1 {{'kernel.decode' op has no 'finalizes'}}
kernel.decode @k {type = f16, head_size = 8, value_size = 8, finalizes}

// -----

// expected-error @+1 {{'causal' failed to satisfy constraint: unit attribute}}
kernel.forward @k {type = f16, head_size = 8, value_size = 8, causal = false}

// -----

// expected-error @+1 {{requires attribute 'type'}}
kernel.delta @k

// -----

// expected-error @+1 {{'type' failed to satisfy constraint: type attribute of 32-bit float}}
kernel.merge @k {type = i32}

// -----

// expected-error @+1 {{'lengths' failed to satisfy constraint: side of attention}}
kernel.tags @k {lengths = "keys"}

// -----

// expected-error @+1 {{'unit' failed to satisfy constraint}}
kernel.spread @k {unit = 12}

// -----

// expected-error @+1 {{'unit' failed to satisfy constraint}}
kernel.pack @k {unit = 32}

// -----

// expected-error @+1 {{'ids' failed to satisfy constraint}}
kernel.lookup @k {ids = i8, unit = 4}

// -----

// expected-error @+1 {{its 'value' is some dense elements}}
kernel.constant @k {value = dense<1.0> : tensor<2xf80>}

// -----

// expected-error @+1 {{its 'value' is some dense elements}}
kernel.constant @k {value = dense<> : tensor<0xf32>}

// -----

// expected-error @+1 {{its 'reduction' is a sum or a maximum}}
kernel.combine @k {type = f32, reduction = #kernel.reduction<product>}

// -----

// expected-error @+1 {{whose value is positive}}
kernel.forward @k {type = f16, head_size = 0, value_size = 320}

// -----

// expected-error @+1 {{whose maximum value is 16384}}
kernel.forward @k {type = f16, head_size = 8, value_size = 16385}

// -----

// expected-error @+1 {{whose maximum value is 16384}}
kernel.backward @k {type = f16, head_size = 16385, value_size = 8}

// -----

// expected-error @+1 {{it 'finalizes' if it has 'sinks'}}
kernel.forward @k {type = f16, head_size = 8, value_size = 8, sinks}

// -----

// expected-error @+1 {{'bias_grad' comes with a 'bias'}}
kernel.backward @k {type = f16, head_size = 8, value_size = 8, bias_grad}

// -----

// expected-error @+1 {{'alibi_grad' comes with 'alibi'}}
kernel.backward @k {type = f16, head_size = 8, value_size = 8, alibi_grad}

// -----

// expected-error @+1 {{it 'writes' f32 or its 'type'}}
kernel.backward @k {type = f16, head_size = 8, value_size = 8, writes = bf16}

// -----

// expected-error @+1 {{it is not 'deterministic' if it 'writes'}}
kernel.backward @k {type = f16, head_size = 8, value_size = 8, writes = f32, deterministic}

// -----

// expected-error @+1 {{it has a 'bias'}}
kernel.bias_grad @k {type = f16, head_size = 8, value_size = 8}

// -----

// expected-error @+1 {{has a mask_mod that is not of type '(i32, i32, i32, i32) -> i1'}}
kernel.forward @k {type = f16, head_size = 8, value_size = 8} mask_mod {
^bb0(%x: i1):
  kernel.yield %x : i1
}

// -----

// expected-error @+1 {{has a mask_mod that does not end in 'kernel.yield'}}
kernel.forward @k {type = f16, head_size = 8, value_size = 8} mask_mod {
^bb0(%x: i1):
}

// -----

// expected-error @+1 {{has a score_mod that cannot use 'math.acosh'}}
kernel.forward @k {type = f16, head_size = 8, value_size = 8} score_mod {
^bb0(%s: f32, %b: i32, %h: i32, %q: i32, %k: i32):
  %0 = math.acosh %s : f32
  kernel.yield %0 : f32
}

// -----

// expected-error @+1 {{has a score_mod that cannot use the type i16}}
kernel.decode @k {type = f16, head_size = 8, value_size = 8} score_mod {
^bb0(%s: f32, %b: i32, %h: i32, %q: i32, %k: i32):
  %0 = arith.trunci %b : i32 to i16
  kernel.yield %s : f32
}

// -----

kernel.backward @k {type = f16, head_size = 8, value_size = 8} score_mod {
^bb0(%s: f32, %b: i32, %h: i32, %q: i32, %k: i32):
  // expected-error @+1 {{'math.copysign' op has no derivative rule}}
  %0 = math.copysign %s, %s : f32
  kernel.yield %0 : f32
}

// -----

// expected-error @+1 {{needs both a 'target' and a 'tuning', or none}}
kernel.forward @k {type = f16, head_size = 8, value_size = 8, tuning = {}}

// -----

// expected-error @+1 {{'tuning' failed to satisfy constraint}}
kernel.forward @k {type = f16, head_size = 8, value_size = 8, target = "sm_90", tuning = {keys = "many"}}

// -----

// expected-error @+1 {{unknown target 'sm_91'}}
kernel.forward @k {type = f16, head_size = 8, value_size = 8, target = "sm_91", tuning = {}}

// -----

// expected-error @+1 {{kernel matmul_f32_f32_f32 has no tuned form on sm_90}}
kernel.matmul @k {a_type = f32, b_type = f32, type = f32, target = "sm_90", tuning = {}}

// -----

// expected-error @+1 {{'b_type' failed to satisfy constraint}}
kernel.matmul @k {a_type = f32, b_type = i32, type = f32}

// -----

// expected-error @+1 {{whose maximum value is 32}}
kernel.matmul @k {a_type = f32, b_type = f32, type = f32, batch_dims = 33}

// -----

// expected-error @+1 {{it has no 'batch_dims' if it is 'grouped'}}
kernel.matmul @k {a_type = f32, b_type = f32, type = f32, grouped = #kernel.grouped<m>, batch_dims = 1}

// -----

// expected-error @+1 {{needs a function}}
kernel.map @k {type = f32, kept = 1}

// -----

// expected-error @+1 {{whose maximum value is 64}}
kernel.map @k {type = f32, kept = 65}

// -----

// expected-error @+1 {{string of the letters cbstiop}}
kernel.map @k {type = f32, kept = 1, access = "x"}

// -----

// expected-error @+1 {{needs a letter of 'access' for each argument}}
kernel.map @k {type = f32, kept = 1} function {
^bb0(%x: f32):
  kernel.yield %x : f32
}

// -----

// expected-error @+1 {{has a function whose result is not of its 'type'}}
kernel.map @k {type = i32, kept = 1, access = "c"} function {
^bb0(%x: f32):
  kernel.yield %x : f32
}

// -----

// expected-error @+1 {{has a function that cannot use the type 'f80'}}
kernel.map @k {type = f32, kept = 1, access = "c"} function {
^bb0(%x: f80):
  kernel.yield %x : f80
}

// -----

// expected-error @+1 {{has a function that cannot choose a rounding mode}}
kernel.map @k {type = f32, kept = 1, access = "c"} function {
^bb0(%x: f32):
  %0 = arith.truncf %x downward : f32 to f16
  kernel.yield %0 : f16
}

// -----

// expected-error @+1 {{has a counter or a parameter that is no i64}}
kernel.map @k {type = f32, kept = 1, access = "i"} function {
^bb0(%x: f32):
  kernel.yield %x : f32
}

// -----

// expected-error @+1 {{can read its target only in a map}}
kernel.row_reduce @k {type = f32, kept = 1, access = "t", reduced = 1, reduction = #kernel.reduction<sum>} function {
^bb0(%x: f32):
  kernel.yield %x : f32
}

// -----

// expected-error @+1 {{of the letters spmrSPMRE, with a capital}}
kernel.rows @k {kept = 1, access = "c", stages = "s"} stage0 {
^bb0(%x: f32):
  kernel.yield %x : f32
}

// -----

// expected-error @+1 {{needs a function for each of its 'stages'}}
kernel.rows @k {kept = 1, access = "c", stages = "sE"} stage0 {
^bb0(%x: f32):
  kernel.yield %x : f32
}

// -----

// expected-error @+1 {{needs stage 1 to take the inputs, and then the totals}}
kernel.rows @k {kept = 1, access = "c", stages = "sE"} stage0 {
^bb0(%x: f32):
  kernel.yield %x : f32
} stage1 {
^bb0(%x: f32):
  kernel.yield %x : f32
}

// -----

// expected-error @+1 {{has one value a row in stage 0, which reads what varies}}
kernel.rows @k {kept = 1, access = "c", stages = "R"} stage0 {
^bb0(%x: f32):
  kernel.yield %x : f32
}

// -----

// expected-error @+1 {{cannot 'split' over its vector loop}}
kernel.column_reduce @k {type = f32, kept = 1, access = "c", split, reduced = 1, reduction = #kernel.reduction<sum>} function {
^bb0(%x: f32):
  kernel.yield %x : f32
}

// -----

// expected-error @+1 {{reads 8 values in 64 loops, which takes more than the limit of 512 parameters}}
kernel.map @k {type = i8, kept = 64, access = "cccccccc"} function {
^bb0(%a: i8, %b: i8, %c: i8, %d: i8, %e: i8, %f: i8, %g: i8, %h: i8):
  kernel.yield %a : i8
}

// -----

// expected-error @+1 {{it is not both 'untagged' and 'counted'}}
kernel.decode @k {type = f16, head_size = 16, value_size = 16, untagged, counted}

// -----

// expected-error @+1 {{has a mask_mod that is not of type '(i32, i32, i32, i32) -> i1'}}
kernel.needs @needs mask_mod {
^bb0(%b: i32):
  kernel.yield %b : i32
}
