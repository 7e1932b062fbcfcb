// RUN: meshattn-opt %s --split-input-file --verify-diagnostics --tile-schedule

tile.kernel @outer work #kernel.grid<bytes = 4, item = single> (%n: i64) {
  tile.grid [%n, %n] (%row: i64, %item: i64) {
    // expected-error @below {{needs the last coordinate of a tile.grid}}
    tile.along %row (%one: i64) {}
  }
}

// -----

tile.kernel @column work #kernel.grid<bytes = 4, item = single> (%n: i64) {
  tile.grid [%n] (%item: i64) {
    // expected-error @below {{needs a region that takes an i64, or a row of them}}
    tile.along %item (%items: tensor<?x1xi64>) {}
  }
}

// -----

tile.kernel @copy work #kernel.grid<bytes = 4, item = single> (%x: !tile.ptr, %n: i64) {
  %false = arith.constant false
  // expected-error @below {{needs the last coordinate of a tile.grid}}
  tile.copy %x to %x[%n x 4] present %n else %false
}

// -----

tile.kernel @visit work #kernel.grid<bytes = 4, item = long> (%n: i64) {
  // expected-error @below {{needs a region that yields ('i1')}}
  tile.visit %n to %n test (%index: i64) {
    tile.yield %index : i64
  } do (%index: i64, %rank: i64) {}
}

// -----

// expected-error @below {{needs one tile.grid, with some extents}}
tile.kernel @empty work #kernel.grid<bytes = 4, item = single> (%n: i64) {}
