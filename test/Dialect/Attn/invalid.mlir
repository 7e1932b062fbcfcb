// RUN: meshattn-opt %s --split-input-file --verify-diagnostics

func.func @f(%q: tensor<1x8x6x16xf32>, %k: tensor<1x8x4x16xf32>, %v: tensor<1x8x4x16xf32>) {
  // expected-error @+1 {{has 6 query heads, which is not a multiple of its 4 key/value heads}}
  %out, %lse = attn.attention %q, %k, %v : tensor<1x8x6x16xf32>, tensor<1x8x4x16xf32>, tensor<1x8x4x16xf32>
      -> tensor<1x8x6x16xf32>, tensor<1x6x8xf32>
  return
}

// -----

func.func @f(%q: tensor<1x8x4x16xf32>, %k: tensor<1x8x2x16xf32>, %v: tensor<1x8x2x16xf32>) {
  // expected-error @+1 {{has no attribute 'casual'; did you mean 'causal'?}}
  %out, %lse = attn.attention %q, %k, %v {casual} : tensor<1x8x4x16xf32>, tensor<1x8x2x16xf32>, tensor<1x8x2x16xf32>
      -> tensor<1x8x4x16xf32>, tensor<1x4x8xf32>
  return
}

// -----

func.func @f(%q: tensor<1x8x4x16xf32>, %k: tensor<1x8x2x16xf32>, %v: tensor<1x8x2x16xf32>) {
  // expected-error @+1 {{attention's attributes take no prefix}}
  %out, %lse = attn.attention %q, %k, %v {attn.causal} : tensor<1x8x4x16xf32>, tensor<1x8x2x16xf32>, tensor<1x8x2x16xf32>
      -> tensor<1x8x4x16xf32>, tensor<1x4x8xf32>
  return
}

// -----

func.func @f(%q: tensor<1x8x4x16xf32>, %k: tensor<1x8x2x16xf32>, %v: tensor<1x8x2x16xf32>) {
  // expected-error @+1 {{has no strategy "tree"}}
  %out, %lse = attn.attention %q, %k, %v {strategy = "tree"} : tensor<1x8x4x16xf32>, tensor<1x8x2x16xf32>, tensor<1x8x2x16xf32>
      -> tensor<1x8x4x16xf32>, tensor<1x4x8xf32>
  return
}

// -----

func.func @f(%q: tensor<1x8x4x16xf32>, %k: tensor<1x8x2x16xf32>, %v: tensor<1x8x2x16xf32>) {
  // expected-error @+1 {{needs a finite scale}}
  %out, %lse = attn.attention %q, %k, %v {scale = 0x7FC00000 : f32} : tensor<1x8x4x16xf32>, tensor<1x8x2x16xf32>, tensor<1x8x2x16xf32>
      -> tensor<1x8x4x16xf32>, tensor<1x4x8xf32>
  return
}

// -----

func.func @f(%q: tensor<1x8x4x16xf32>, %k: tensor<1x8x2x16xf16>, %v: tensor<1x8x2x16xf16>) {
  // expected-error @+1 {{needs q, k and v of one element type}}
  %out, %lse = attn.attention %q, %k, %v : tensor<1x8x4x16xf32>, tensor<1x8x2x16xf16>, tensor<1x8x2x16xf16>
      -> tensor<1x8x4x16xf32>, tensor<1x4x8xf32>
  return
}

// -----

func.func @f(%q: tensor<1x8x4x16xf64>, %k: tensor<1x8x2x16xf32>, %v: tensor<1x8x2x16xf32>) {
  // expected-error @+1 {{tensor of f32, f16 or bf16}}
  %out, %lse = attn.attention %q, %k, %v : tensor<1x8x4x16xf64>, tensor<1x8x2x16xf32>, tensor<1x8x2x16xf32>
      -> tensor<1x8x4x16xf64>, tensor<1x4x8xf32>
  return
}

// -----

func.func @f(%q: tensor<1x?x4x16xf32>, %k: tensor<1x8x2x16xf32>, %v: tensor<1x8x2x16xf32>) {
  // expected-error @+1 {{must be a static [batch, tokens, heads, dim] tensor}}
  %out, %lse = attn.attention %q, %k, %v : tensor<1x?x4x16xf32>, tensor<1x8x2x16xf32>, tensor<1x8x2x16xf32>
      -> tensor<1x?x4x16xf32>, tensor<1x4x8xf32>
  return
}

// -----

func.func @f(%q: tensor<1x8x4x16xf32>, %k: tensor<2x8x2x32xf32>, %v: tensor<2x8x2x32xf32>) {
  // expected-error @+1 {{needs k of shape [B, Sk, Hkv, D] = [1, 8, 2, 16], but it is [2, 8, 2, 32]}}
  %out, %lse = attn.attention %q, %k, %v : tensor<1x8x4x16xf32>, tensor<2x8x2x32xf32>, tensor<2x8x2x32xf32>
      -> tensor<1x8x4x16xf32>, tensor<1x4x8xf32>
  return
}

// -----

func.func @f(%q: tensor<1x8x4x16xf32>, %k: tensor<1x8x2x16xf32>, %v: tensor<1x9x2x16xf32>) {
  // expected-error @+1 {{needs v of shape [B, Sk, Hkv, Dv] = [1, 8, 2, 16], but it is [1, 9, 2, 16]}}
  %out, %lse = attn.attention %q, %k, %v : tensor<1x8x4x16xf32>, tensor<1x8x2x16xf32>, tensor<1x9x2x16xf32>
      -> tensor<1x8x4x16xf32>, tensor<1x4x8xf32>
  return
}

// -----

func.func @f(%q: tensor<1x8x4x16xf32>, %k: tensor<1x8x2x16xf32>, %v: tensor<1x8x2x32xf32>) {
  // expected-error @+1 {{needs an output of shape [B, Sq, H, Dv] = [1, 8, 4, 32]}}
  %out, %lse = attn.attention %q, %k, %v : tensor<1x8x4x16xf32>, tensor<1x8x2x16xf32>, tensor<1x8x2x32xf32>
      -> tensor<1x8x4x16xf32>, tensor<1x4x8xf32>
  return
}

// -----

func.func @f(%q: tensor<1x8x4x16xf32>, %k: tensor<1x8x2x16xf32>, %v: tensor<1x8x2x16xf32>) {
  // expected-error @+1 {{needs an output of q's element type}}
  %out, %lse = attn.attention %q, %k, %v : tensor<1x8x4x16xf32>, tensor<1x8x2x16xf32>, tensor<1x8x2x16xf32>
      -> tensor<1x8x4x16xf16>, tensor<1x4x8xf32>
  return
}

// -----

func.func @f(%q: tensor<1x8x4x16xf32>, %k: tensor<1x8x2x16xf32>, %v: tensor<1x8x2x16xf32>) {
  // expected-error @+1 {{needs a log-sum-exp of shape [B, H, Sq] = [1, 4, 8], but it is [1, 8, 4]}}
  %out, %lse = attn.attention %q, %k, %v : tensor<1x8x4x16xf32>, tensor<1x8x2x16xf32>, tensor<1x8x2x16xf32>
      -> tensor<1x8x4x16xf32>, tensor<1x8x4xf32>
  return
}

// -----

func.func @f(%q: tensor<1x8x4x0xf32>, %k: tensor<1x8x2x0xf32>, %v: tensor<1x8x2x0xf32>) {
  // expected-error @+1 {{needs head sizes of at least 1}}
  %out, %lse = attn.attention %q, %k, %v : tensor<1x8x4x0xf32>, tensor<1x8x2x0xf32>, tensor<1x8x2x0xf32>
      -> tensor<1x8x4x0xf32>, tensor<1x4x8xf32>
  return
}

// -----

func.func @f(%q: tensor<1x8x4x16xf32>, %k: tensor<1x8x0x16xf32>, %v: tensor<1x8x0x16xf32>) {
  // expected-error @+1 {{has 4 query heads, but no key/value head}}
  %out, %lse = attn.attention %q, %k, %v : tensor<1x8x4x16xf32>, tensor<1x8x0x16xf32>, tensor<1x8x0x16xf32>
      -> tensor<1x8x4x16xf32>, tensor<1x4x8xf32>
  return
}

// -----

func.func @f(%q: tensor<1x8x4x16xf32>, %k: tensor<1x1073741825x2x16xf32>, %v: tensor<1x1073741825x2x16xf32>) {
  // expected-error @+1 {{has 1073741825 tokens, but the limit is 1073741824}}
  %out, %lse = attn.attention %q, %k, %v : tensor<1x8x4x16xf32>, tensor<1x1073741825x2x16xf32>, tensor<1x1073741825x2x16xf32>
      -> tensor<1x8x4x16xf32>, tensor<1x4x8xf32>
  return
}

// -----

func.func @f(%i: index) {
  // expected-error @+1 {{needs tags of shape [rows, 3, tokens] = [1, 3, 4]}}
  %0 = attn.tags %i {size = 5, devices = 2, order = #spmd.order<zigzag>} : tensor<1x3x3xi32>
  return
}

// -----

func.func @f(%tags: tensor<1x3x17xi32>) {
  // expected-error @+1 {{needs bounds of shape [rows, runs, 4] = [1, 2, 4]}}
  %0 = attn.tile_bounds %tags : tensor<1x3x17xi32> -> tensor<1x1x4xi32>
  return
}
