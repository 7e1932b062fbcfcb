//===- AttnOps.td - Attention, whole and in parts -------------------------===//

#ifndef MESHATTN_DIALECT_ATTN_IR_ATTNOPS_TD
#define MESHATTN_DIALECT_ATTN_IR_ATTNOPS_TD

include "meshattn/Dialect/Spmd/IR/SpmdAttrs.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Attn_Dialect : Dialect {
  let name = "attn";
  let cppNamespace = "::meshattn::attn";
  let summary = "Attention, and the parts that one device computes";
  let description = [{
    Users write `attn.attention` on global tensors. Partitioning rewrites it with
    the other ops, which rest on two ideas.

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

class Attn_Tensor<list<Type> elements, int rank, string text>
    : Type<And<[StaticShapeTensorOf<elements>.predicate,
                HasAnyRankOfPred<[rank]>]>, text, "::mlir::RankedTensorType">;
def Attn_Tokens : Attn_Tensor<[F32, F16, BF16], 4,
    "a static [batch, tokens, heads, dim] tensor of f32, f16 or bf16">;
def Attn_Rows : Attn_Tensor<[F32], 3,
    "a static [batch, heads, tokens] tensor of f32">;
def Attn_Accumulator : Attn_Tensor<[F32], 4,
    "a static [batch, tokens, heads, dim] tensor of f32">;
def Attn_Tags : Attn_Tensor<[I32], 3, "a static [rows, 3, tokens] tensor of i32">;
def Attn_Bounds : Attn_Tensor<[I32], 3, "a static [rows, runs, 4] tensor of i32">;

def Attn_Ids : Attn_Tensor<[I32], 2, "a static [batch, tokens] tensor of i32">;
def Attn_Lengths : Attn_Tensor<[I32], 1, "a static [batch] tensor of i32">;
def Attn_PerHead : Attn_Tensor<[F32], 1, "a static [heads] tensor of f32">;
def Attn_Bias : Attn_Tensor<[F32, F16, BF16], 4,
    "a static [batch, heads, queries, keys] tensor of f32, f16 or bf16">;
def Attn_Mask : Attn_Tensor<[I1], 4,
    "a static [batch, heads, queries, keys] tensor of i1">;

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
    Optional<Attn_PerHead>:$alibi_slopes, UnitAttr:$causal,
    OptionalAttr<DenseI64ArrayAttr>:$window, OptionalAttr<F32Attr>:$softcap);
defvar ScoreRegions =
    (region MaxSizedRegion<1>:$score_mod, MaxSizedRegion<1>:$mask_mod);
defvar ScoreClauses = [{
    `bias` `(` $bias `:` type($bias) `)`
  | `mask` `(` $mask `:` type($mask) `)`
  | `alibi_slopes` `(` $alibi_slopes `:` type($alibi_slopes) `)`
}];
defvar ScoreFunctions = "(`score_mod` $score_mod^)? (`mask_mod` $mask_mod^)?";

def Attn_AttentionOp
    : Attn_Op<"attention", [AttrSizedOperandSegments, IsolatedFromAbove]> {
  let summary = "Scaled dot-product attention on global tensors";
  let description = [{
    `q` is `[B, Sq, H, D]`, `k` is `[B, Sk, Hkv, D]` and `v` is
    `[B, Sk, Hkv, Dv]`, all of one type. H is a multiple of Hkv, and query head h
    reads KV head `h / (H / Hkv)`. `out` is `[B, Sq, H, Dv]`. `lse`, the natural
    logarithm of the softmax's denominator, is `[B, H, Sq]`.

    Unless `positions` are given, key j is at j and query i at `i + L - Sq`,
    where L is the request's `kv_lengths` entry, or Sk. A query at pq sees a key
    at pk when all of these that apply hold:

    | | |
    |---|---|
    | `kv_lengths` | `j < L` |
    | `segments` | their ids are equal and not negative |
    | `causal` | `pk <= pq` |
    | `window = array<i64: left, right>` | `pq - left <= pk <= pq + right`; -1 is unbounded |
    | `mask` | it is true; each dimension is 1 or that of `[B, H, Sq, Sk]` |
    | `mask_mod` | the region, of `(b, h, pq, pk)` as i32, yields true |

    The score is, in this order: `scale * q.k`, by default `1 / sqrt(D)`;
    `softcap * tanh(s / softcap)`; plus `bias`, which broadcasts like `mask`;
    minus `alibi_slopes[h] * |pq - pk|`; what `score_mod` yields for
    `(score, b, h, pq, pk)`. A score of -inf hides its key. The regions hold
    scalar arith and math ops. `sinks[h]` is one more logit in the denominator.

    A query that sees no key gives 0, and an `lse` of -inf or its sink. Padding
    may hold anything. Positions lie within 2^30 of zero, and lengths are
    clamped to `[0, Sk]`. `bounds` stands for positions, segments and lengths.

    `strategy` is `"auto"` (the default), `"all_gather"`, `"ring"`, `"ulysses"`,
    `"hybrid"` or `"split_kv"`. The planner replaces `"auto"` and adds two details:
    `exchange`, how many neighbouring devices of a hybrid exchange heads, and
    `restripe`, which deals contiguous tokens out in stripes first.

    ```mlir
    %out, %lse = attn.attention %q, %k, %v segments(%ids, %ids : !ids, !ids)
        {causal, window = array<i64: 255, 0>, strategy = "ring"}
        : !q, !kv, !kv -> !q, tensor<1x8x64xf32>
    ```
  }];
  let arguments = !con(
      (ins Attn_Tokens:$q, Attn_Tokens:$k, Attn_Tokens:$v), TokenOperands,
      ScoreArguments,
      (ins Optional<Attn_PerHead>:$sinks, Optional<Attn_BoundsType>:$bounds,
           OptionalAttr<F32Attr>:$scale, OptionalAttr<StrAttr>:$strategy,
           OptionalAttr<ConfinedAttr<I64Attr, [IntPositive]>>:$exchange,
           UnitAttr:$restripe));
  let results = (outs Attn_Tokens:$out, Attn_Rows:$lse);
  let regions = ScoreRegions;
  let assemblyFormat = !strconcat("$q `,` $k `,` $v oilist(", TokenClauses, "|",
      ScoreClauses, [{
      | `sinks` `(` $sinks `:` type($sinks) `)` | `bounds` `(` $bounds `)`)
  }], ScoreFunctions, [{
    attr-dict `:` type($q) `,` type($k) `,` type($v) `->` type($out) `,` type($lse)
  }]);
  let extraClassDeclaration = [{
    float getScaleOrDefault();
  }];
}

def Attn_YieldOp : Attn_Op<"yield", [
    Terminator, ParentOneOf<["AttentionOp", "PartialAttentionOp"]>]> {
  let summary = "Ends a score or mask function";
  let description = [{
    ```mlir
    %even, %even_lse = attn.attention %q, %k, %v mask_mod {
    ^bb0(%b: i32, %h: i32, %pq: i32, %pk: i32):
      %odd = arith.trunci %pk : i32 to i1
      attn.yield %odd : i1
    } : !q, !kv, !kv -> !q, tensor<1x8x64xf32>
    ```
  }];
  let arguments = (ins AnyTypeOf<[F32, I1]>:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
  let hasVerifier = 0;
}

def Attn_BoundsOp : Attn_Op<"bounds", [AttrSizedOperandSegments]> {
  let summary = "Tags and tile bounds for several attention ops to reuse";
  let description = [{
    Pass the result to each layer, through calls too, as `bounds(%shared)`. The
    tags and bounds are computed on the device, once for each way that the tokens
    come to be laid out.

    ```mlir
    %shared = attn.bounds segments(%ids, %ids : !ids, !ids)
    ```
  }];
  let arguments = TokenOperands;
  let results = (outs Attn_BoundsType:$bounds);
  let assemblyFormat = !strconcat("oilist(", TokenClauses, ") attr-dict");
}

def Attn_TagsOp : Attn_Op<"tags", [AttrSizedOperandSegments]> {
  let summary = "The tags of one device's tokens";
  let description = [{
    A sequence of `size` tokens is dealt to `devices` in rounds of `chunk`, with
    every second round backwards if `mirrored`. This gives the tags of share
    number `piece`. If the sequence was first cut into blocks of `block` tokens,
    each padded to `padded_block`, it is the padded one that is dealt.

    Unless given, a token's position is its index plus `position_offset`, and its
    segment 0. `lengths` makes padding of the keys past them; for queries, which
    name their number of `keys`, it moves the positions instead.

    ```mlir
    %tags = attn.tags %c0 {size = 64, devices = 1, chunk = 64} : tensor<1x3x64xi32>
    ```
  }];
  let arguments = (ins Index:$piece, Optional<Attn_Ids>:$positions,
                       Optional<Attn_Ids>:$segments,
                       Optional<Attn_Lengths>:$lengths,
                       ConfinedAttr<I64Attr, [IntNonNegative]>:$size,
                       ConfinedAttr<I64Attr, [IntPositive]>:$devices,
                       ConfinedAttr<I64Attr, [IntPositive]>:$chunk,
                       UnitAttr:$mirrored,
                       DefaultValuedAttr<ConfinedAttr<I64Attr, [IntPositive]>, "1">:$block,
                       DefaultValuedAttr<ConfinedAttr<I64Attr, [IntPositive]>, "1">:$padded_block,
                       DefaultValuedAttr<I64Attr, "0">:$position_offset,
                       OptionalAttr<I64Attr>:$keys);
  let results = (outs Attn_Tags:$tags);
  let assemblyFormat = [{
    $piece oilist(`positions` `(` $positions `:` type($positions) `)`
                | `segments` `(` $segments `:` type($segments) `)`
                | `lengths` `(` $lengths `:` type($lengths) `)`)
    attr-dict `:` type($tags)
  }];
}

def Attn_SpreadHeadsOp
    : Attn_Op<"spread_heads", [AllElementTypesMatch<["input", "result"]>]> {
  let summary = "Lines up the KV heads that each member of an exchange needs";
  let description = [{
    Member p of `pieces` will have `heads_per_piece` query heads, from global
    head `head_offset + p * heads_per_piece` on. The result has an equal run of
    heads for each member, starting with the KV head of its first query head. A
    head that several members need is repeated.

    ```mlir
    %spread = attn.spread_heads %k offsets(%c0, %c0)
        {pieces = 4, heads_per_piece = 2, group = 4} : !kv -> tensor<1x64x4x32xf16>
    ```
  }];
  let arguments = (ins Attn_Tokens:$input, Index:$head_offset,
                       Index:$kv_head_offset,
                       ConfinedAttr<I64Attr, [IntPositive]>:$pieces,
                       ConfinedAttr<I64Attr, [IntNonNegative]>:$heads_per_piece,
                       ConfinedAttr<I64Attr, [IntPositive]>:$group);
  let results = (outs Attn_Tokens:$result);
  let assemblyFormat = [{
    $input `offsets` `(` $head_offset `,` $kv_head_offset `)` attr-dict
    `:` type($input) `->` type($result)
  }];
}

def Attn_TileBoundsOp : Attn_Op<"tile_bounds"> {
  let summary = "The least and greatest tags of each run of 16 tokens";
  let description = [{
    From these a kernel tells whether a tile of queries sees none, some or all
    of a tile of keys, without looking at the tokens.

    ```mlir
    %bounds = attn.tile_bounds %tags : tensor<1x3x64xi32> -> tensor<1x4x4xi32>
    ```
  }];
  let arguments = (ins Attn_Tags:$tags);
  let results = (outs Attn_Bounds:$bounds);
  let builders = [OpBuilder<(ins "::mlir::Value":$tags)>];
  let assemblyFormat = "$tags attr-dict `:` type($tags) `->` type($bounds)";
}

def Attn_PartialAttentionOp
    : Attn_Op<"partial_attention", [
    AllTypesMatch<["max", "sum"]>, AttrSizedOperandSegments, IsolatedFromAbove]> {
  let summary = "Attention over some of the keys";
  let description = [{
    Gives the partial of `q` over `k` and `v`, merged with the partial `after`
    if there is one. The offsets are the global numbers of the first batch row,
    query head and KV head here; global query head h reads KV head `h / group`.
    Masks and scores are those of `attn.attention`. `bias` and `mask` hold the
    local batch, heads and queries but all the keys, and `alibi_slopes` all the heads.

    ```mlir
    %acc, %max, %sum = attn.partial_attention %q, %k, %v
        tags(%tags, %tags : tensor<1x3x64xi32>, tensor<1x3x64xi32>)
        bounds(%bounds, %bounds : tensor<1x4x4xi32>, tensor<1x4x4xi32>)
        offsets(%c0, %c0, %c0) {causal, group = 4, scale = 0.125 : f32}
        : !q, !kv, !kv -> tensor<1x64x8x32xf32>, tensor<1x8x64xf32>
    ```
  }];
  let arguments = !con(
      (ins Attn_Tokens:$q, Attn_Tokens:$k, Attn_Tokens:$v,
           Attn_Tags:$q_tags, Attn_Tags:$kv_tags,
           Attn_Bounds:$q_bounds, Attn_Bounds:$kv_bounds,
           Index:$batch_offset, Index:$head_offset, Index:$kv_head_offset,
           Variadic<AnyRankedTensor>:$after),
      ScoreArguments,
      (ins F32Attr:$scale, ConfinedAttr<I64Attr, [IntPositive]>:$group));
  let results = (outs Attn_Accumulator:$acc, Attn_Rows:$max, Attn_Rows:$sum);
  let regions = ScoreRegions;
  let assemblyFormat = !strconcat([{
    $q `,` $k `,` $v
    `tags` `(` $q_tags `,` $kv_tags `:` type($q_tags) `,` type($kv_tags) `)`
    `bounds` `(` $q_bounds `,` $kv_bounds `:` type($q_bounds) `,` type($kv_bounds) `)`
    `offsets` `(` $batch_offset `,` $head_offset `,` $kv_head_offset `)`
    oilist(`after` `(` $after `:` type($after) `)` |
  }], ScoreClauses, ")", ScoreFunctions, [{
    attr-dict `:` type($q) `,` type($k) `,` type($v) `->` type($acc) `,` type($max)
  }]);
}

def Attn_FinalizeOp : Attn_Op<"finalize", [
    AllTypesMatch<["max", "sum"]>, AttrSizedOperandSegments]> {
  let summary = "Turns partials over all the keys into attention's results";
  let description = [{
    Merges `parts` partials, which are stacked along the batch dimension, and
    each head's sink, found from the global number of the first head. `out` is
    then `acc / sum`, or 0 where `sum` is 0, and `lse` is `max + log(sum)`.

    ```mlir
    %final, %final_lse = attn.finalize %acc, %max, %sum
        : tensor<1x64x8x32xf32>, tensor<1x8x64xf32> -> !q, tensor<1x8x64xf32>
    ```
  }];
  let arguments = (ins Attn_Accumulator:$acc, Attn_Rows:$max, Attn_Rows:$sum,
                       Optional<Attn_PerHead>:$sinks, Optional<Index>:$head_offset,
                       DefaultValuedAttr<ConfinedAttr<I64Attr, [IntPositive]>, "1">:$parts);
  let results = (outs Attn_Tokens:$out, Attn_Rows:$lse);
  let assemblyFormat = [{
    $acc `,` $max `,` $sum (`sinks` `(` $sinks^ `:` type($sinks) `,` $head_offset `)`)?
    attr-dict `:` type($acc) `,` type($max) `->` type($out) `,` type($lse)
  }];
}

#endif // MESHATTN_DIALECT_ATTN_IR_ATTNOPS_TD
