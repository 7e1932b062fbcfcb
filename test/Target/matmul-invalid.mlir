// A schedule refuses a program that is not the product which its work describes.

// RUN: meshattn-opt %s --exec-generate-tiles -o %t
// DEFINE: %{refused} = not meshattn-opt --tile-schedule 2>&1 | FileCheck %s --check-prefix
kernel.matmul @product {a_type = f32, b_type = f32, type = f32}

// RUN: sed '/tile.store/d' %t | %{refused}=LOOPS
// LOOPS: 'tile.kernel' op is not a matrix product: it needs loops over rows and columns

// RUN: sed 's/constant 0.0/constant 1.0/' %t | %{refused}=SUM
// RUN: sed 's/tile.store/tile.store add/' %t | %{refused}=SUM
// SUM: it needs to store the plain sum of its products

// RUN: sed 's/a = f32/a = f16/' %t | %{refused}=WORK
// RUN: sed 's/out = f32/&, batch_dims = 1/' %t | %{refused}=WORK
// WORK: it needs the types, the transpositions and the grid of its work

// RUN: sed 's/a_k_stride] : \(.*\)) ->/a_k_stride] finite : \1) ->/' %t | %{refused}=PLAIN
// PLAIN: it needs to load and store plain matrices

// RUN: sed 's/tile.for %%n/tile.for %%k/' %t | %{refused}=SIZES
// SIZES: it needs 'm' rows and 'n' columns, by which a launch is sized

// RUN: sed 's/tile.for %%m/tile.write %%cst, %%out[%%m] : (!tile.ptr, i64, f32) -> () &/' %t | %{refused}=OTHERS
// OTHERS: it needs its other ops only to compute scalars
