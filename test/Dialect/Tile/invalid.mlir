// RUN: meshattn-opt %s --split-input-file --verify-diagnostics

func.func @f() {
  // expected-error @+1 {{'tile.kernel' op expects parent op 'builtin.module'}}
  tile.kernel @k work "any" () {}
  return
}

// -----

func.func @f(%n: i64) {
  // expected-error @+1 {{needs a region that takes ('i64', 'i64')}}
  tile.grid [%n, %n] (%i: i64) {}
  return
}

// -----

func.func @f(%n: i64) {
  // expected-error @+1 {{needs a region that takes a row or a column of indices first}}
  tile.for %n () {}
  return
}

// -----

func.func @f(%n: i64) {
  // expected-error @+1 {{needs a region that takes a row or a column of indices first}}
  tile.for %n (%pairs: tensor<?x?xi32>) {}
  return
}

// -----

func.func @f(%n: i64) {
  // expected-error @+1 {{needs a region that takes a row or a column of indices first}}
  tile.for %n (%reals: tensor<1x?xf32>) {}
  return
}

// -----

func.func @f(%n: i64, %x: f32) {
  // expected-error @+1 {{needs results of the types that it starts from}}
  tile.for %n from %x : f32 (%items: tensor<1x?xi32>, %held: f32) {}
  return
}

// -----

func.func @f(%n: i64, %x: f32) {
  // expected-error @+1 {{needs a region that yields ('f32')}}
  %last = tile.for %n from %x : f32 (%items: tensor<1x?xi32>, %held: f32) {} -> f32
  return
}

// -----

func.func @f(%n: i64) {
  // expected-error @+1 {{attribute 'width' failed to satisfy constraint}}
  tile.for %n attributes {width = 3} (%items: tensor<1x?xi32>) {}
  return
}

// -----

func.func @f(%all: !tile.tokens, %row: i64, %any: i1) {
  // expected-error @+1 {{needs a region that yields ('i1', 'i1')}}
  tile.for_visible %all to %all[%row : i64] classify (%q0: i32, %q1: i32, %q2: i32, %q3: i32,
      %k0: i32, %k1: i32, %k2: i32, %k3: i32) {
    tile.yield %any : i1
  } do (%columns: tensor<1x?xi32>, %full: i1) {}
  return
}

// -----

func.func @f(%all: !tile.tokens, %row: i64, %any: i1) {
  // expected-error @+1 {{needs a region that takes ('tensor<1x?xi32>', 'i1')}}
  tile.for_visible %all to %all[%row : i64] classify (%q0: i32, %q1: i32, %q2: i32, %q3: i32,
      %k0: i32, %k1: i32, %k2: i32, %k3: i32) {
    tile.yield %any, %any : i1, i1
  } do (%columns: tensor<1x?xi32>) {}
  return
}

// -----

func.func @f(%x: f32) {
  // expected-error @+1 {{needs a region that takes ('f32')}}
  %y = tile.apply %x : f32 to (%z: f16) { tile.yield %z : f16 } -> f16
  return
}

// -----

func.func @f(%a: tensor<8x8xf32>, %b: tensor<4x1xf32>) {
  // expected-error @+1 {{needs tiles that broadcast to its results' shape}}
  %c = tile.map %a, %b : tensor<8x8xf32>, tensor<4x1xf32> (%x: f32, %y: f32) {
    tile.yield %x : f32
  } -> tensor<8x8xf32>
  return
}

// -----

func.func @f(%a: tensor<8x1xf32>, %b: tensor<1x8xf32>) {
  // expected-error @+1 {{needs tiles that broadcast to its results' shape}}
  %c = tile.map %a, %b : tensor<8x1xf32>, tensor<1x8xf32> (%x: f32, %y: f32) {
    tile.yield %x : f32
  } -> tensor<8x1xf32>
  return
}

// -----

func.func @f(%a: tensor<8x8xf32>, %b: tensor<8x1xi32>) {
  // expected-error @+1 {{needs a region that takes ('f32', 'i32')}}
  %c = tile.map %a, %b : tensor<8x8xf32>, tensor<8x1xi32> (%x: f32, %y: f32) {
    tile.yield %x : f32
  } -> tensor<8x8xf32>
  return
}

// -----

!warps = tensor<8x8xf32, #tile.mma<row_warps = 1, column_warps = 1>>
!lanes = tensor<8x8xf32, #tile.lanes<along = rows, count = 8>>
func.func @f(%a: !warps, %b: !lanes) {
  // expected-error-re @+1 {{needs one layout in registers, but has {{.*}}#tile.lanes{{.*}}; add a tile.convert}}
  %c = tile.map %a, %b : !warps, !lanes (%x: f32, %y: f32) { tile.yield %x : f32 } -> !warps
  return
}

// -----

!shared = tensor<8x8xf32, #tile.shared<form = rows>>
func.func @f(%a: !shared) {
  // expected-error @+1 {{needs one layout in registers}}
  %c = tile.map %a : !shared (%x: f32) { tile.yield %x : f32 } -> !shared
  return
}

// -----

func.func @f(%a: tensor<8x4xf32>) {
  // expected-error @+1 {{cannot multiply 'tensor<8x4xf32>' by 'tensor<8x4xf32>' to give 'tensor<8x8xf32>'}}
  %c = tile.dot %a, %a : (tensor<8x4xf32>, tensor<8x4xf32>) -> tensor<8x8xf32>
  return
}

// -----

func.func @f(%a: tensor<8x4xf32>) {
  // expected-error @+1 {{cannot multiply}}
  %c = tile.dot %a transposed, %a : (tensor<8x4xf32>, tensor<8x4xf32>) -> tensor<8x8xf32>
  return
}

// -----

func.func @f(%a: tensor<8x8xf32>) {
  // expected-error @+1 {{needs a sum and a result of one f32 type}}
  %c = tile.dot %a, %a : (tensor<8x8xf32>, tensor<8x8xf32>) -> tensor<8x8xf16>
  return
}

// -----

func.func @f(%a: tensor<8x8xf32>, %sum: tensor<8x4xf32>) {
  // expected-error @+1 {{needs a sum and a result of one f32 type}}
  %c = tile.dot %a, %a into %sum : (tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x4xf32>) -> tensor<8x8xf32>
  return
}

// -----

func.func @f(%a: tensor<8x8xf32>, %decay: tensor<8x1xf32>) {
  // expected-error @+1 {{needs a sum to decay, and a factor for each row}}
  %c = tile.dot %a, %a by %decay : (tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x1xf32>) -> tensor<8x8xf32>
  return
}

// -----

func.func @f(%a: tensor<8x8xf32>, %decay: tensor<1x8xf32>) {
  // expected-error @+1 {{needs a sum to decay, and a factor for each row}}
  %c = tile.dot %a, %a into %a by %decay
      : (tensor<8x8xf32>, tensor<8x8xf32>, tensor<8x8xf32>, tensor<1x8xf32>) -> tensor<8x8xf32>
  return
}

// -----

func.func @f(%a: tensor<8x8xf32>) {
  // expected-error @+1 {{cannot reduce 'tensor<8x8xf32>' to 'tensor<8x8xf32>'}}
  %c = tile.reduce sum %a : (tensor<8x8xf32>) -> tensor<8x8xf32>
  return
}

// -----

func.func @f(%a: tensor<8x8xf32>) {
  // expected-error @+1 {{cannot reduce 'tensor<8x8xf32>' to 'tensor<4x1xf32>'}}
  %c = tile.reduce sum %a : (tensor<8x8xf32>) -> tensor<4x1xf32>
  return
}

// -----

func.func @f(%a: tensor<8x8xf32>, %total: f32) {
  // expected-error @+1 {{needs a total of its result's type}}
  %c = tile.reduce sum %a into %total : (tensor<8x8xf32>, f32) -> tensor<8x1xf32>
  return
}

// -----

func.func @f(%a: tensor<8x8xf32>, %decay: tensor<8x1xf32>) {
  // expected-error @+1 {{needs a total of its result's type}}
  %c = tile.reduce sum %a by %decay : (tensor<8x8xf32>, tensor<8x1xf32>) -> tensor<8x1xf32>
  return
}

// -----

func.func @f(%a: tensor<8x8xf32>) {
  // expected-error @+1 {{requires the same element type}}
  %c = tile.convert %a : tensor<8x8xf32> to tensor<8x8xf16>
  return
}

// -----

func.func @f(%data: !tile.ptr, %rows: tensor<8x1xi32>) {
  // expected-error @+1 {{needs indices that broadcast to its result's shape}}
  %c = tile.read %data[%rows] : (!tile.ptr, tensor<8x1xi32>) -> tensor<8x8xf32>
  return
}

// -----

func.func @f(%data: !tile.ptr, %i: i64) {
  // expected-error @+1 {{only the last index may have no stride}}
  %c = tile.read %data[%i, %i] : (!tile.ptr, i64, i64) -> f32
  return
}

// -----

func.func @f(%x: f32) {
  // expected-error @+1 {{'result' must be tile}}
  %c = tile.splat %x -> tensor<8xf32>
  return
}
