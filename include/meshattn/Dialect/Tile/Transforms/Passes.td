//===- Passes.td - Passes on tile programs --------------------------------===//

include "mlir/Pass/PassBase.td"

def TileExpandMathPass : Pass<"tile-expand-math"> {
  let summary = "Inlines users' functions, and writes out elementary functions";
  let description = [{
    A kernel may call neither libm nor libdevice. What is left is arithmetic
    that every target has, and that cannot trap in a `tile.apply`.

    ```mlir
    %q = tile.apply %a, %b : i32, i32 to (%x: i32, %y: i32) {
      %z = arith.divui %x, %y : i32
    // becomes
    %by = arith.select %is_zero, %one, %b : i32
    %z = arith.divui %a, %by : i32
    %q = arith.select %is_zero, %zero, %z : i32
    ```
  }];
  let dependentDialects = ["::mlir::math::MathDialect"];
}
