//===- TileBase.td - The tile dialect, its types and its layouts ----------===//

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"

def Tile_Dialect : Dialect {
  let name = "tile";
  let cppNamespace = "::meshattn::tile";
  let summary = "Kernels as programs on tiles, for any machine";
  let description = [{
    A tile is a tensor of rank 2. A side of 1 is broadcast, and so is a scalar.
    A side of `?` is the target's to choose: `--tile-schedule` fixes it, and
    gives each tile a layout as its encoding. Scalars are computed with `arith`,
    `math` and `scf`.

    An address is a buffer and a sum of terms, which count elements:
    `%k[%head * %head_stride, %keys * %token_stride]`. An index is a scalar or a
    tile, and the last may have no stride. The last tile of a loop may reach past
    its end, and the items there are *absent*: their rows load as zeros, and
    are not stored.
  }];
  let dependentDialects = ["::mlir::arith::ArithDialect"];
  let useDefaultAttributePrinterParser = 1;
  let useDefaultTypePrinterParser = 1;
}

class Tile_Op<string mnemonic, list<Trait> traits = []>
    : Op<Tile_Dialect, mnemonic, traits>;

class Tile_Type<string name, string keyword, string about>
    : TypeDef<Tile_Dialect, name> {
  let mnemonic = keyword;
  let summary = about;
}
def Tile_Pointer : Tile_Type<"Pointer", "ptr", "a place in a kernel's buffer">;
def Tile_Tokens : Tile_Type<"Tokens", "tokens", "a sequence of tagged tokens">;

def Tile_Number : AnyTypeOf<[AnySignlessInteger, AnyFloat]>;
def Tile_Tile : RankedTensorOf<[Tile_Number], [HasAnyRankOfPred<[2]>], "tile">;
def Tile_Value : AnyTypeOf<[Tile_Tile, Tile_Number], "tile or scalar">;
def Tile_Index : AnyTypeOf<[I32, I64, 2DTensorOf<[I32, I64]>], "index">;

class Tile_Enum<string name, list<string> cases>
    : I32EnumAttr<name, !interleave(cases, " or "),
                  !foreach(i, !range(cases), I32EnumAttrCase<
                      !toupper(!substr(cases[i], 0, 1)) # !substr(cases[i], 1),
                      i, cases[i]>)> {
  let cppNamespace = "::meshattn::tile";
}
def Tile_Side : Tile_Enum<"Side", ["rows", "columns"]>;
def Tile_Form : Tile_Enum<"Form", ["rows", "narrow", "panels"]>;
def Tile_Plane : Tile_Enum<"Plane", ["index", "position", "segment"]>;
def Tile_Combiner : Tile_Enum<"Combiner", ["sum", "product", "max"]>;

class Tile_Layout<string name> : AttrDef<Tile_Dialect, name> {
  let mnemonic = !tolower(name);
  let assemblyFormat = "`<` struct(params) `>`";
}

def Tile_LanesAttr : Tile_Layout<"Lanes"> {
  let summary = "In registers, with `count` consecutive rows or columns across "
                "the lanes of a vector or of a warp";
  let parameters = (ins EnumParameter<Tile_Side>:$along, "int64_t":$count);
}

def Tile_MmaAttr : Tile_Layout<"Mma"> {
  let summary = "In the registers of a grid of warps, as tensor cores hold sums";
  let description = [{
    Rows and columns are dealt out to the warps 16 at a time. Of each 8 x 8
    square, lane l has columns `2 * (l % 4)` and the next of row `l / 4`. If it
    is `transposed`, all this holds of the tile's transpose.
  }];
  let parameters = (ins "int64_t":$row_warps, "int64_t":$column_warps,
                        DefaultValuedParameter<"bool", "false">:$transposed);
}

def Tile_ScratchAttr : Tile_Layout<"Scratch"> {
  let summary = "In a CPU task's memory, as `word`s: f32, or pairs of bf16";
  let description = [{
    `panels` are stored by columns, a register block of rows at a time.
  }];
  let parameters = (ins EnumParameter<Tile_Form>:$form, "::mlir::Type":$word);
}

def Tile_SharedAttr : Tile_Layout<"Shared"> {
  let summary = "In shared memory, swizzled, in a ring of `stages` buffers";
  let description = [{
    `rows` take whole lines of 128 bytes, and `narrow` ones may share a line.
    `panels` are a line wide and follow one another, as TMA writes them.
  }];
  let parameters = (ins EnumParameter<Tile_Form>:$form,
                        DefaultValuedParameter<"int64_t", "1">:$stages);
}
