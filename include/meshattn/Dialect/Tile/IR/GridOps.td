//===- GridOps.td - Ops for grids of small, independent items -------------===//
//
// A run is the points of a grid that differ only in the last coordinate, the
// item. Only `tile.along` and `tile.copy` may use that, so a target can take a
// stretch of a run at once, and do the other ops once for all of it.
//
//===----------------------------------------------------------------------===//

def Tile_AlongOp : Tile_RegionOp<"along"> {
  let summary = "Runs its region on a point's item, if that is below `count`";
  let description = [{
    The region takes one item, or a row of them, which is the last index of its
    reads and writes. Those leave out the absent. With a `width`, a point stands
    for so many items, which are aligned as one where they are consecutive.
  }];
  let arguments = (ins I64:$item, Optional<I64>:$count, Tile_Width:$width);
  let assemblyFormat =
      "$item (`below` $count^)? attr-dict-with-keyword custom<Body>($region)";
}

def Tile_CopyOp : Tile_Op<"copy", [MemoryEffects<[MemRead, MemWrite]>]> {
  let summary = "Copies a point's item of `bytes`, if that is below `count`";
  let description = [{
    Items are aligned to their size. Those from `present` on are not read: all
    of their bits become `bit`.
  }];
  let arguments = (ins Tile_Pointer:$source, Tile_Pointer:$target, I64:$item,
      Optional<I64>:$count, I64:$present, I1:$bit,
      ConfinedAttr<I64Attr, [IntPowerOf2, IntMaxValue<16>]>:$bytes);
  let assemblyFormat = [{
    $source `to` $target `[` $item (`below` $count^)? `x` $bytes `]`
    `present` $present `else` $bit attr-dict
  }];
  let hasVerifier = 1;
}

def Tile_VisitOp : Tile_RegionOp<"visit"> {
  let summary = "Runs its region on each index of a range that passes `test`, "
                "and counts those";
  let description = [{
    The region takes the index, and how many passed before it. Unless they are
    `ordered`, the visits may run at once.
  }];
  let arguments = (ins I64:$begin, I64:$end, UnitAttr:$ordered);
  let results = (outs I64:$count);
  let regions = (region SizedRegion<1>:$region, SizedRegion<1>:$test);
  let assemblyFormat = [{
    $begin `to` $end (`ordered` $ordered^)? attr-dict-with-keyword
    `test` custom<Body>($test) `do` custom<Body>($region)
  }];
}

def Tile_TableOp : Tile_Op<"table", [Pure]> {
  let summary = "Some bytes that the kernel's image holds, aligned to 16";
  let arguments = (ins StrAttr:$bytes);
  let results = (outs Tile_Pointer:$result);
  let assemblyFormat = "$bytes attr-dict";
}
