//===- KernelOps.td - One op for each kind of kernel ----------------------===//

include "meshattn/Dialect/Kernel/IR/Declaration.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

defvar Floats = [F32, F16, BF16];
defvar Summands = Floats # [I1, I8, I32, I64];
defvar Elements = Summands # [F64];
class OneOf<list<Type> types> : TypeAttrOf<AnyTypeOf<types>>;
class UpTo<int most> : ConfinedAttr<I64Attr, [IntPositive, IntMaxValue<most>]>;
defvar Float = OneOf<Floats>;
defvar Unit = ConfinedAttr<I64Attr, [IntPowerOf2, IntMaxValue<16>]>;
defvar Tuning = ConfinedAttr<DictionaryAttr, [AttrConstraint<CPred<[{
  llvm::all_of(cast<DictionaryAttr>($_self), [](NamedAttribute entry) {
    auto value = dyn_cast<IntegerAttr>(entry.getValue());
    return value && value.getType().isSignlessInteger(64);
  })}]>, "of integers">]>;
defvar Tunable = (ins OptionalAttr<StrAttr>:$target, OptionalAttr<Tuning>:$tuning);
class Rule<string text, string holds> : PredOpTrait<text, CPred<holds>>;

class Kernel_Op<string mnemonic, string what, dag attributes = (ins),
                list<Trait> traits = [], list<string> functions = []>
    : Op<Kernel_Dialect, mnemonic, traits # [
        Symbol, IsolatedFromAbove, NoTerminator, HasParent<"::mlir::ModuleOp">,
        DeclareOpInterfaceMethods<Kernel_Declaration>]> {
  defvar names = functions # ["code"];
  let summary = what;
  let arguments = !con((ins SymbolNameAttr:$sym_name), attributes);
  let regions = !dag(region, !listsplat(MaxSizedRegion<1>, !size(names)), names);
  let assemblyFormat = !foldl("$sym_name attr-dict", names, format, name,
                              format # " (`" # name # "` $" # name # "^)?");
}

def Kernel_YieldOp : Op<Kernel_Dialect, "yield", [Terminator]> {
  let summary = "Ends a function of scalars";
  let arguments = (ins AnyType:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

def Kernel_CapturedOp : Op<Kernel_Dialect, "captured", [Pure]> {
  let summary = "`attn.captured`, of a parameter that holds `element`s";
  let arguments = (ins ConfinedAttr<I64Attr, [IntNonNegative]>:$number,
                       OneOf<Elements>:$element, Variadic<AnyTypeOf<[I32, I64]>>:$indices);
  let results = (outs AnyTypeOf<[F64, F32, I1, I32, I64]>:$result);
  let assemblyFormat = [{
    $number `` `[` $indices `]` `of` $element attr-dict `:` functional-type($indices, $result)
  }];
}

// Attention.

// What is `quantized` is i8, or with `fp8` f8E4M3FN.
defvar CacheFormat =
    (ins UnitAttr:$quantized, UnitAttr:$fp8, UnitAttr:$paged, UnitAttr:$strided);
defvar TagSource = (ins UnitAttr:$untagged, UnitAttr:$counted);
defvar OneTagSource =
    Rule<"it is not both 'untagged' and 'counted'", "!getUntagged() || !getCounted()">;
defvar HeadSize = UpTo<16384>;

class Kernel_AttentionOp<string mnemonic, string what, dag attributes,
                         list<Trait> rules = []>
    : Kernel_Op<mnemonic, what, !con(
        (ins Float:$type, HeadSize:$head_size, HeadSize:$value_size, UnitAttr:$causal,
             UnitAttr:$window, UnitAttr:$mask, UnitAttr:$softcap,
             OptionalAttr<Float>:$bias, UnitAttr:$alibi, UnitAttr:$dropout,
             UnitAttr:$classed),
        attributes), rules # [Kernel_AttentionDeclaration],
        ["score_mod", "mask_mod"]>;

class Kernel_GradientOp<string mnemonic, string what, list<Trait> rules = [],
                        dag attributes = (ins UnitAttr:$sinks)>
    : Kernel_AttentionOp<mnemonic, what, !con(
        (ins UnitAttr:$deterministic, UnitAttr:$dlse, UnitAttr:$bias_grad,
             UnitAttr:$alibi_grad, OptionalAttr<Float>:$writes, UnitAttr:$listed,
             UnitAttr:$finalizes, OptionalAttr<DenseI64ArrayAttr>:$capture_grads),
        attributes), rules # [
        Rule<"'bias_grad' comes with a 'bias'", "!getBiasGrad() || getBias()">,
        Rule<"'alibi_grad' comes with 'alibi'", "!getAlibiGrad() || getAlibi()">,
        Rule<"it 'writes' f32 or its 'type'",
             "!getWrites() || getWrites()->isF32() || getWrites() == getType()">,
        Rule<"it 'writes' or 'finalizes', and not both", "!getWrites() || !getFinalizes()">,
        Rule<"it is not 'deterministic' if it 'writes'",
             "!getWrites() || !getDeterministic()">]> {
  let extraClassDeclaration = "static bool isBackward() { return true; }";
}

def Kernel_TagsOp : Kernel_Op<"tags",
    "Writes the index, position and segment of each token of a piece",
    (ins UnitAttr:$positions, UnitAttr:$segments, OptionalAttr<Kernel_SideAttr>:$lengths,
         UnitAttr:$layout, UnitAttr:$starts)>;
def Kernel_CountedTagsOp : Kernel_Op<"counted_tags",
    "Counts the keys that a cache holds, and writes the tags and bounds of those alone",
    (ins UnitAttr:$segments)>;
def Kernel_BoundsOp : Kernel_Op<"bounds", "Sums up the tags of each run of tokens">;
def Kernel_NeedsOp : Kernel_Op<"needs", "Flags the runs of keys that some query may see",
    (ins UnitAttr:$causal, UnitAttr:$window), [], ["mask_mod"]> {
  let hasRegionVerifier = 1;
}
def Kernel_FrameCellsOp : Kernel_Op<"frame_cells",
    "Fits the cells of a table of classes to the tokens' positions", (ins UnitAttr:$kv_tags)>;
def Kernel_MarkCellsOp : Kernel_Op<"mark_cells",
    "Marks the cells that have a visible pair, and those that have a hidden one",
    (ins UnitAttr:$kv_tags, UnitAttr:$causal, UnitAttr:$window, UnitAttr:$mask), [],
    ["mask_mod"]> {
  let hasRegionVerifier = 1;
}
def Kernel_SumCellsOp : Kernel_Op<"sum_cells", "Takes running sums of the marks, along one side">;
def Kernel_ForwardOp : Kernel_AttentionOp<"forward", "Attention",
    !con((ins UnitAttr:$accumulates, UnitAttr:$finalizes, UnitAttr:$sinks), TagSource, Tunable),
    [Rule<"it 'finalizes' if it has 'sinks'", "!getSinks() || getFinalizes()">, OneTagSource]>;
def Kernel_DecodeOp : Kernel_AttentionOp<"decode",
    "Attention over a cache, with the keys split into partials",
    !con(CacheFormat, TagSource, (ins UnitAttr:$listed, UnitAttr:$ragged)), [OneTagSource,
     Rule<"it is not 'ragged', 'untagged' or 'counted' if it is 'listed'",
          "!getListed() || !(getRagged() || getUntagged() || getCounted())">]>;
def Kernel_CutRequestsOp : Kernel_Op<"cut_requests",
    "Cuts the queries of a ragged batch into the items of a `decode`">;
def Kernel_FindSlotsOp : Kernel_Op<"find_slots", "Writes where each key is, from its tags">;
def Kernel_ListKeysOp : Kernel_Op<"list_keys",
    "Finds the listed keys that are here, once each, and writes their tags",
    (ins UnitAttr:$by_table, UnitAttr:$positions, UnitAttr:$segments, UnitAttr:$lengths)>;
def Kernel_ListMaskOp : Kernel_Op<"list_mask", "Marks the listed keys in a mask tensor">;
def Kernel_CheckListsOp : Kernel_Op<"check_lists",
    "Tags the queries that list a key out of range, so that their results are NaN">;
def Kernel_MergeOp : Kernel_Op<"merge", "Adds up partials and finalizes them",
    (ins Float:$type, UnitAttr:$sinks, UnitAttr:$packed, UnitAttr:$strided, UnitAttr:$counted)>;
def Kernel_PartialPackOp : Kernel_Op<"partial_pack", "Adds up partials into one buffer",
    (ins UnitAttr:$counted)>;
def Kernel_AddPartialOp : Kernel_Op<"add_partial",
    "Adds one partial to another in place: its `acc`, and only then its `statistics`",
    (ins UnitAttr:$statistics)>;
def Kernel_DeltaOp : Kernel_Op<"delta", "Sums each row of an output times its cotangent",
    (ins Float:$type, UnitAttr:$dlse, UnitAttr:$strided, OptionalAttr<Float>:$q_type)>;
def Kernel_HeadSumsOp : Kernel_Op<"head_sums",
    "Finishes a gradient that has an element for each head", (ins UnitAttr:$sinks)>;
def Kernel_BackwardOp : Kernel_GradientOp<"backward",
    "Attention's gradients", [Rule<"it is not 'listed'", "!getListed()">], Tunable>;
def Kernel_RowTotalsOp : Kernel_GradientOp<"row_totals",
    "Adds up again the rows with a large log-sum-exp">;
def Kernel_LargeRowGradsOp : Kernel_GradientOp<"large_row_grads",
    "Adds the gradients of the rows with a large log-sum-exp, or of `every_row`",
    [], (ins UnitAttr:$sinks, UnitAttr:$every_row)>;
defvar IsListed = Rule<"it is 'listed'", "getListed()">;
def Kernel_ListedGradsOp : Kernel_GradientOp<"listed_grads",
    "`large_row_grads` for one `side`, where queries list their keys", [IsListed],
    (ins UnitAttr:$sinks, UnitAttr:$every_row, Kernel_SideAttr:$side)>;
def Kernel_ListBatchOp : Kernel_GradientOp<"list_batch",
    "Copies one `side` of some lists out for `backward`, or adds its gradients `back`",
    [IsListed], (ins UnitAttr:$back, Kernel_SideAttr:$side)>;
def Kernel_BiasGradOp : Kernel_GradientOp<"bias_grad",
    "Adds up the bias's gradient in a fixed order", [Rule<"it has a 'bias'", "getBias()">]>;
def Kernel_CaptureGradOp : Kernel_GradientOp<"capture_grad",
    "Adds up a capture's gradient in a fixed order",
    [Rule<"it has one of 'capture_grads'", "getCaptureGrads() && getCaptureGrads()->size() == 1">]>;

// Caches and experts.

def Kernel_AdvanceOp : Kernel_Op<"advance", "Decides whether new tokens fit in a cache",
    (ins UnitAttr:$counts, UnitAttr:$paged)>;
def Kernel_CheckPagesOp : Kernel_Op<"check_pages", "Finds the requests that lack a page">;
def Kernel_AppendOp : Kernel_Op<"append", "Writes new tokens into a cache",
    !con((ins Float:$type, UnitAttr:$counts), CacheFormat)>;
def Kernel_TopKOp : Kernel_Op<"top_k", "Chooses each token's experts">;
def Kernel_AdmitOp : Kernel_Op<"admit", "Drops the choices over an expert's capacity">;
def Kernel_CountChoicesOp : Kernel_Op<"count_choices", "Counts the choices in each bucket">;
def Kernel_PlaceChoicesOp : Kernel_Op<"place_choices", "Sorts counted choices into rows">;
def Kernel_SumRowsOp : Kernel_Op<"sum_rows", "Adds up each token's rows", (ins Float:$type)>;

// Products and loops.

defvar Factor = TypeAttrOf<MatmulOperand>;
def Kernel_MatmulOp : Kernel_Op<"matmul", "A matrix product, batched or grouped",
    !con((ins Factor:$a_type, Factor:$b_type, Float:$type, UnitAttr:$a_transposed,
              UnitAttr:$b_transposed, UnitAttr:$few_rows, OptionalAttr<UpTo<32>>:$batch_dims,
              DefaultValuedAttr<Kernel_GroupedAttr, "Grouped::No">:$grouped), Tunable),
    [Rule<"it has no 'batch_dims' if it is 'grouped'",
          "!getBatchDims() || getGrouped() == Grouped::No">]>;

defvar Access = StringBasedAttr<
    CPred<[{isa<StringAttr>($_self) && cast<StringAttr>($_self).getValue()
              .find_first_not_of("cbstiop") == StringRef::npos}]>,
    "string of the letters cbstiop">;
class Kernel_LoopOp<string mnemonic, string what, dag attributes = (ins
        UpTo<64>:$reduced, Kernel_ReductionAttr:$reduction, UnitAttr:$split)>
    : Kernel_Op<mnemonic, what, !con(
        (ins OneOf<Elements>:$type, DefaultValuedStrAttr<Access, "">:$access,
             UnitAttr:$wide, UnitAttr:$scatters, UpTo<64>:$kept), attributes),
        [], ["function"]> {
  let hasRegionVerifier = 1;
}
def Kernel_MapOp : Kernel_LoopOp<"map", "Applies a function in a nest of loops", (ins)> {
  let extraClassDeclaration = [{
    static unsigned getReduced() { return 0; }
    static Reduction getReduction() { return Reduction::Sum; }
    static bool getSplit() { return false; }
  }];
}
def Kernel_ColumnReduceOp : Kernel_LoopOp<"column_reduce",
    "Reduces a function's values, with a total in each lane">;
def Kernel_RowReduceOp : Kernel_LoopOp<"row_reduce",
    "Reduces a function's values, with all lanes on one total">;
def Kernel_RowsOp : Kernel_Op<"rows", "Takes each row through several reductions and maps",
    (ins DefaultValuedStrAttr<Access, "">:$access, StrAttr:$stages, UnitAttr:$wide,
         UpTo<64>:$kept), [], !foreach(number, !range(16), "stage" # number)> {
  let hasRegionVerifier = 1;
}

// Data movement.

def Kernel_PackOp : Kernel_Op<"pack", "Deals tokens out to pieces", (ins Unit:$unit)>;
def Kernel_UnpackOp : Kernel_Op<"unpack", "The inverse of `pack`", (ins Unit:$unit)>;
def Kernel_ReorderOp : Kernel_Op<"reorder", "Puts tokens in a layout's order, or `back`",
    (ins Unit:$unit, UnitAttr:$back)>;
def Kernel_ListRunsOp : Kernel_Op<"list_runs", "Lists the runs that are flagged">;
def Kernel_PickOp : Kernel_Op<"pick", "Copies a round of the listed runs", (ins Unit:$unit)>;
def Kernel_UnpickOp : Kernel_Op<"unpick", "The transpose of `pick`">;
def Kernel_SpreadOp : Kernel_Op<"spread",
    "Copies each KV head to the pieces that read it", (ins Unit:$unit)>;
def Kernel_FoldOp : Kernel_Op<"fold", "The transpose of `spread`">;
def Kernel_CombineOp : Kernel_Op<"combine", "The arithmetic of a reducing collective",
    (ins OneOf<Summands>:$type, Kernel_ReductionAttr:$reduction),
    [Rule<"its 'reduction' is a sum or a maximum", "getReduction() != Reduction::Product">]>;
def Kernel_ConstantOp : Kernel_Op<"constant", "Writes out a tensor that its image holds",
    (ins ElementsAttr:$value), [PredOpTrait<
      "its 'value' is some dense elements of f32, f16, bf16, i1, i8, i32 or i64",
      And<[CPred<"isa<DenseIntOrFPElementsAttr>(getValue()) && !getValue().empty()">,
           SubstLeaves<"$_self", "getValue().getElementType()",
                       AnyTypeOf<Elements>.predicate>]>>]>;
def Kernel_LookupOp : Kernel_Op<"lookup", "Copies the row that each id names",
    (ins OneOf<[I32, I64]>:$ids, Unit:$unit)>;
def Kernel_AddRowsOp : Kernel_Op<"add_rows", "The transpose of `lookup`",
    (ins OneOf<[I32, I64]>:$ids, Float:$type)>;
