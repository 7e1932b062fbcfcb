//===- AttnBase.td - What attention's ops share ---------------------------===//

#ifndef MESHATTN_DIALECT_ATTN_IR_ATTNBASE_TD
#define MESHATTN_DIALECT_ATTN_IR_ATTNBASE_TD

include "meshattn/Dialect/Spmd/IR/SpmdAttrs.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Attn_Dialect : Dialect {
  let name = "attn";
  let cppNamespace = "::meshattn::attn";
  let summary = "Attention, and the parts that one device computes";
  let description = [{
    Users write `attn.attention` and `attn.attention_grad` on global tensors.
    Partitioning rewrites them with the other ops, which rest on two ideas.

    **Tags.** Each token carries its global index, its position and its segment,
    and whether a query sees a key depends on their tags alone. So no op needs to
    know how the tokens were dealt out or moved. Tags are `tensor<Rx3xSxi32>`: a
    plane for each of the three, where R is the batch size, or 1 if the batch
    shares them. Padding has a negative segment.

    **Partials.** Attention over some of the keys gives, for each query and in
    f32, the greatest score `max`, the sum of `exp(score - max)`, and the sum
    `acc` of `exp(score - max) * v`. Partials over different keys merge exactly.

    A module's `attn.machine` attribute tells the planner about links and memory.
  }];
  let dependentDialects = ["::meshattn::spmd::SpmdDialect"];
  let hasOperationAttrVerify = 1;
  let useDefaultTypePrinterParser = 1;
  let extraClassDeclaration = [{
    static constexpr ::llvm::StringLiteral kMachine = "attn.machine";
  }];
}

def Attn_BoundsType : TypeDef<Attn_Dialect, "Bounds"> {
  let mnemonic = "bounds";
  let summary = "Token tags and their tile bounds, made by `attn.bounds`";
}

class Attn_Op<string mnemonic, list<Trait> traits = []>
    : Op<Attn_Dialect, mnemonic, traits # [Pure]> {
  let hasVerifier = 1;
}

// The dimensions `fixed` cannot have run-time sizes.
class Attn_Tensor<list<Type> elements, int rank, list<int> fixed, string text>
    : Type<And<[RankedTensorOf<elements>.predicate, HasAnyRankOfPred<[rank]>] #
               !foreach(dim, fixed, CPred<
                   "!::llvm::cast<::mlir::ShapedType>($_self).isDynamicDim(" # dim # ")">)>,
           text, "::mlir::RankedTensorType">;
def Attn_Tokens : Attn_Tensor<[F32, F16, BF16], 4, [2, 3],
    "a [batch, tokens, heads, dim] tensor of f32, f16 or bf16, with static heads and dim">;
def Attn_Rows : Attn_Tensor<[F32], 3, [1],
    "a [batch, heads, tokens] tensor of f32, with static heads">;
def Attn_Accumulator : Attn_Tensor<[F32], 4, [3],
    "a [batch, tokens, heads, dim] tensor of f32, with a static dim">;
def Attn_Tags : Attn_Tensor<[I32], 3, [1], "a [rows, 3, tokens] tensor of i32">;
def Attn_Bounds : Attn_Tensor<[I32], 3, [2], "a [rows, runs, 4] tensor of i32">;

def Attn_Ids : Attn_Tensor<[I32], 2, [], "a [batch, tokens] tensor of i32">;
def Attn_Lengths : Attn_Tensor<[I32], 1, [], "a [batch] tensor of i32">;
def Attn_PerHead : Attn_Tensor<[F32], 1, [0], "a static [heads] tensor of f32">;
def Attn_Seed : Attn_Tensor<[I32], 1, [0], "a tensor of two i32">;
def Attn_Bias : Attn_Tensor<[F32, F16, BF16], 4, [1],
    "a [batch, heads, queries, keys] tensor of f32, f16 or bf16, with static heads">;
def Attn_Mask : Attn_Tensor<[I1], 4, [1],
    "a [batch, heads, queries, keys] tensor of i1, with static heads">;
def Attn_Capture : Type<
    And<[RankedTensorOf<[F64, F32, F16, BF16, I1, I8, I32, I64]>.predicate,
         HasAnyRankOfPred<!range(9)>]>,
    "a tensor of f64, f32, f16, bf16, i1, i8, i32 or i64, with at most 8 dimensions",
    "::mlir::RankedTensorType">;
def Attn_Classes : Attn_Tensor<[I64], 4, [1],
    "a [rows, heads, height, width] tensor of i64, with static heads">;

class Attn_SizeAbove<int bound, string text> : ConfinedAttr<Spmd_AnySize, [
    AttrConstraint<CPred<"!::meshattn::toSize($_self).isAtMost(" # bound # ")">, text>]>;
defvar Attn_Size = Attn_SizeAbove<-1, "whose value is non-negative">;
defvar Attn_PositiveSize = Attn_SizeAbove<0, "whose value is positive">;

def Attn_Stored : Type<And<[RankedTensorOf<[F32, F16, BF16, I8, F8E4M3FN]>.predicate,
                            HasAnyRankOfPred<[4, 5]>]>,
    "a tensor of f32, f16, bf16, i8 or f8E4M3FN, of 4 dimensions or, if paged, 5",
    "::mlir::RankedTensorType">;
def Attn_Scales : Type<RankedTensorOf<[F32]>.predicate,
    "a tensor of f32", "::mlir::RankedTensorType">;
def Attn_Pages : Attn_Tensor<[I32], 2, [], "a [batch, pages] tensor of i32">;
def Attn_Lists : Attn_Tensor<[I32], 4, [2],
    "a [batch, queries, heads, keys] tensor of i32, with static heads">;

// What says how k and v are stored, where they are a cache.
defvar CacheArguments = (ins
    Optional<Attn_Scales>:$k_scales, Optional<Attn_Scales>:$v_scales,
    Optional<Attn_Pages>:$pages, OptionalAttr<DenseI64ArrayAttr>:$axis_order);
defvar CacheClauses = [{
    `scales` `(` $k_scales `,` $v_scales `:` type($k_scales) `,` type($v_scales) `)`
  | `pages` `(` $pages `:` type($pages) `)`
}];

// What says where tokens are, and which are padding.
defvar TokenOperands = (ins
    Optional<Attn_Ids>:$q_positions, Optional<Attn_Ids>:$kv_positions,
    Optional<Attn_Ids>:$q_segments, Optional<Attn_Ids>:$kv_segments,
    Optional<Attn_Lengths>:$kv_lengths);
defvar TokenClauses = [{
    `positions` `(` $q_positions `,` $kv_positions `:` type($q_positions) `,` type($kv_positions) `)`
  | `segments` `(` $q_segments `,` $kv_segments `:` type($q_segments) `,` type($kv_segments) `)`
  | `kv_lengths` `(` $kv_lengths `:` type($kv_lengths) `)`
}];

// What makes a score of two tokens, or hides one from the other.
defvar ScoreArguments = (ins
    Optional<Attn_Bias>:$bias, Optional<Attn_Mask>:$mask,
    Optional<Attn_PerHead>:$alibi_slopes, Optional<Attn_Seed>:$seed,
    Optional<Attn_Lists>:$key_indices,
    Variadic<Attn_Capture>:$captures,
    UnitAttr:$causal, OptionalAttr<DenseI64ArrayAttr>:$window,
    OptionalAttr<F32Attr>:$softcap, OptionalAttr<F32Attr>:$dropout);
defvar ScoreRegions =
    (region MaxSizedRegion<1>:$score_mod, MaxSizedRegion<1>:$mask_mod);
defvar ScoreClauses = [{
    `bias` `(` $bias `:` type($bias) `)`
  | `mask` `(` $mask `:` type($mask) `)`
  | `alibi_slopes` `(` $alibi_slopes `:` type($alibi_slopes) `)`
  | `seed` `(` $seed `:` type($seed) `)`
  | `key_indices` `(` $key_indices `:` type($key_indices) `)`
  | `captures` `(` $captures `:` type($captures) `)`
}];
// What follows the clauses, up to the types of the results.
defvar ScoreEnding = [{
    (`score_mod` $score_mod^)? (`mask_mod` $mask_mod^)?
    attr-dict `:` type($q) `,` type($k) `,` type($v) `->`
}];

// An attention and its gradient have these, on global tensors.
defvar GlobalArguments = !con(
    (ins Attn_Tokens:$q, Attn_Tokens:$k, Attn_Tokens:$v), TokenOperands,
    ScoreArguments,
    (ins Optional<Attn_PerHead>:$sinks, Optional<Attn_BoundsType>:$bounds,
         Optional<Attn_Ids>:$q_layout, Optional<Attn_Ids>:$kv_layout,
         OptionalAttr<F32Attr>:$scale, OptionalAttr<StrAttr>:$strategy,
         OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$exchange,
         OptionalAttr<ConfinedAttr<I64Attr, [IntPositive, IntMaxValue<64>]>>:$rounds,
         UnitAttr:$restripe, UnitAttr:$deterministic));
defvar GlobalClauses = !strconcat("oilist(", TokenClauses, "|", ScoreClauses, [{
    | `sinks` `(` $sinks `:` type($sinks) `)` | `bounds` `(` $bounds `)`
    | `q_layout` `(` $q_layout `:` type($q_layout) `)`
    | `kv_layout` `(` $kv_layout `:` type($kv_layout) `)`)
}], ScoreEnding);

// And these over some of the keys, on one device.
defvar PartialArguments = !con(
    (ins Attn_Tags:$q_tags, Attn_Tags:$kv_tags,
         Attn_Bounds:$q_bounds, Attn_Bounds:$kv_bounds,
         Index:$batch_offset, Index:$head_offset, Index:$kv_head_offset,
         Variadic<AnyRankedTensor>:$after, Optional<Attn_Classes>:$classes),
    ScoreArguments,
    (ins F32Attr:$scale, ConfinedAttr<I64Attr, [IntPositive]>:$group,
         OptionalAttr<Spmd_AnySize>:$all_keys));
defvar PartialOperands = [{
    $q `,` $k `,` $v
    `tags` `(` $q_tags `,` $kv_tags `:` type($q_tags) `,` type($kv_tags) `)`
    `bounds` `(` $q_bounds `,` $kv_bounds `:` type($q_bounds) `,` type($kv_bounds) `)`
    `offsets` `(` $batch_offset `,` $head_offset `,` $kv_head_offset `)`
}];
defvar PartialClauses =
    !strconcat("`after` `(` $after `:` type($after) `)` |",
               "`classes` `(` $classes `:` type($classes) `)` |", ScoreClauses);

// The interfaces only name accessors that those arguments generate.
class Getters<string type, list<string> names> {
  list<InterfaceMethod> all =
      !foreach(name, names, InterfaceMethod<"", type, "get" # name>);
}
defvar Tensor = "::mlir::TypedValue<::mlir::RankedTensorType>";

def Attn_Scoring : OpInterface<"Scoring"> {
  let cppNamespace = "::meshattn::attn";
  let description = "An op that scores queries against keys.";
  let methods = !listconcat(
      Getters<Tensor, ["Q", "K", "V", "Bias", "Mask", "AlibiSlopes", "Seed"]>.all,
      Getters<Tensor, ["KeyIndices"]>.all,
      Getters<"::mlir::OperandRange", ["Captures"]>.all,
      Getters<"bool", ["Causal"]>.all,
      Getters<"::std::optional<::llvm::ArrayRef<int64_t>>", ["Window"]>.all,
      Getters<"::mlir::FloatAttr", ["ScaleAttr", "SoftcapAttr", "DropoutAttr"]>.all,
      Getters<"::mlir::Region &", ["ScoreMod", "MaskMod"]>.all);
}

def Attn_CacheAccess : OpInterface<"CacheAccess"> {
  let cppNamespace = "::meshattn::attn";
  let description = "An op whose k and v may be stored as a cache is.";
  let methods = !listconcat(
      Getters<Tensor, ["K", "V", "KScales", "VScales", "Pages"]>.all,
      Getters<"::std::optional<::llvm::ArrayRef<int64_t>>", ["AxisOrder"]>.all);
}

def Attn_GlobalAttention : OpInterface<"GlobalAttention", [Attn_Scoring]> {
  let cppNamespace = "::meshattn::attn";
  let description = "An attention or its gradient, before partitioning.";
  let methods = !listconcat(
      Getters<Tensor, ["QPositions", "KvPositions", "QSegments", "KvSegments",
                       "KvLengths", "Sinks", "Out", "Lse"]>.all,
      Getters<"::mlir::Value", ["Bounds", "QLayout", "KvLayout"]>.all,
      Getters<"::mlir::OpOperand &", ["QMutable", "KMutable", "VMutable"]>.all,
      Getters<"::mlir::MutableOperandRange",
              !foreach(name, ["QPositions", "KvPositions", "QSegments",
                              "KvSegments", "KvLengths", "Bias", "Mask",
                              "AlibiSlopes", "Seed", "Sinks", "Bounds", "QLayout",
                              "KvLayout", "KeyIndices", "Captures"],
                       name # "Mutable")>.all,
      Getters<"::std::optional<::llvm::StringRef>", ["Strategy"]>.all,
      Getters<"::std::optional<uint64_t>", ["Exchange", "Rounds"]>.all,
      Getters<"bool", ["Restripe"]>.all);
}

def Attn_PartialScoring : OpInterface<"PartialScoring", [Attn_Scoring]> {
  let cppNamespace = "::meshattn::attn";
  let description = "An attention or its gradient, over some of the keys.";
  let methods = !listconcat(
      Getters<Tensor, ["QTags", "KvTags", "QBounds", "KvBounds", "Classes"]>.all,
      Getters<"::mlir::Value", ["BatchOffset", "HeadOffset", "KvHeadOffset"]>.all,
      Getters<"::mlir::IntegerAttr", ["GroupAttr"]>.all,
      Getters<"::mlir::Attribute", ["AllKeysAttr"]>.all);
}

#endif // MESHATTN_DIALECT_ATTN_IR_ATTNBASE_TD
