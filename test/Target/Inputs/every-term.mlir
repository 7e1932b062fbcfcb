// Attention's three programs, with every term.

kernel.forward @forward {type = bf16, head_size = 16, value_size = 16,
    causal, window, mask, softcap, bias = f16, alibi, dropout,
    accumulates, finalizes, sinks} score_mod {
^bb0(%s: f32, %b: i32, %h: i32, %q: i32, %k: i32):
  %bent = math.sin %s : f32
  kernel.yield %bent : f32
} mask_mod {
^bb0(%b: i32, %h: i32, %q: i32, %k: i32):
  %rest = arith.remui %k, %q : i32
  %visible = arith.cmpi ne, %rest, %h : i32
  kernel.yield %visible : i1
}

kernel.decode @decode {type = bf16, head_size = 16, value_size = 16,
    causal, window, mask, softcap, bias = f16, alibi, dropout,
    quantized, paged} score_mod {
^bb0(%s: f32, %b: i32, %h: i32, %q: i32, %k: i32):
  %bent = math.sin %s : f32
  kernel.yield %bent : f32
} mask_mod {
^bb0(%b: i32, %h: i32, %q: i32, %k: i32):
  %rest = arith.remui %k, %q : i32
  %visible = arith.cmpi ne, %rest, %h : i32
  kernel.yield %visible : i1
}

kernel.backward @backward {type = bf16, head_size = 16, value_size = 16,
    causal, window, mask, softcap, bias = f16, alibi, dropout,
    deterministic, dlse, bias_grad, alibi_grad} score_mod {
^bb0(%s: f32, %b: i32, %h: i32, %q: i32, %k: i32):
  %bent = math.sin %s : f32
  kernel.yield %bent : f32
} mask_mod {
^bb0(%b: i32, %h: i32, %q: i32, %k: i32):
  %rest = arith.remui %k, %q : i32
  %visible = arith.cmpi ne, %rest, %h : i32
  kernel.yield %visible : i1
}
