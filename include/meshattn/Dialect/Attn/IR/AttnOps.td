//===- AttnOps.td - Attention on global tensors ---------------------------===//

#ifndef MESHATTN_DIALECT_ATTN_IR_ATTNOPS_TD
#define MESHATTN_DIALECT_ATTN_IR_ATTNOPS_TD

include "meshattn/Dialect/Attn/IR/CacheOps.td"
include "meshattn/Dialect/Attn/IR/FetchOps.td"
include "meshattn/Dialect/Attn/IR/LocalOps.td"
include "meshattn/Dialect/Attn/IR/ModelOps.td"

def Attn_AttentionOp : Attn_Op<"attention", [
    Attn_GlobalAttention, AttrSizedOperandSegments, IsolatedFromAbove]> {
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
    | `key_indices` | the query's list has j. It is `[B, Sq, 1, K]`, or `[B, Sq, Hkv, K]` with a list for each KV head |

    The score is, in this order: `scale * q.k`, by default `1 / sqrt(D)`;
    `softcap * tanh(s / softcap)`; plus `bias`, which broadcasts like `mask`;
    minus `alibi_slopes[h] * |pq - pk|`; what `score_mod` yields for
    `(score, b, h, pq, pk)`. A score of -inf hides its key. The regions hold
    scalar arith and math ops, and read the `captures` by `attn.captured`. Every
    device has all of those. `sinks[h]` is one more logit in the denominator.

    A query that sees no key gives 0, and an `lse` of -inf or its sink. Padding
    may hold anything. `bounds` stands for positions, segments and lengths.

    A list is in any order, may repeat a key, and has -1 for none. The time then
    follows K and not Sk. An entry outside `[-1, Sk)` makes its query's results NaN.

    A length outside `[0, Sk]`, or a key's position more than 2^30 from zero, makes
    its request's results NaN. Such a position of a query makes that query's NaN.
    The gradients then have NaN wherever those queries see a key.

    `dropout` is the probability that a weight is dropped; the rest are scaled by
    `1 / (1 - dropout)`. Which ones drop depends only on `seed`, low word first,
    and on the global batch row, head, query and key. `deterministic` asks for
    gradients that are bit-equal from run to run, as the results always are.

    `strategy` is `"auto"` (the default), `"all_gather"`, `"ring"`, `"ulysses"`,
    `"hybrid"`, `"split_kv"` or `"fetch"`. The planner replaces `"auto"` and adds
    details: `exchange`, how many neighbouring devices of a hybrid or a fetch exchange heads,
    the `rounds` of a fetch, and `restripe`, which deals contiguous tokens out in
    stripes first.

    With a `q_layout`, the queries are permuted: number s of row b, in every
    operand and result, is query `q_layout[b, s]`. A `kv_layout` says that of the
    keys, but for those of `bias` and `mask`. `--attn-apply-layout` adds both.

    ```mlir
    %out, %lse = attn.attention %q, %k, %v segments(%ids, %ids : !ids, !ids)
        {causal, window = array<i64: 255, 0>, strategy = "ring"}
        : !q, !kv, !kv -> !q, tensor<1x8x64xf32>
    ```
  }];
  let arguments = GlobalArguments;
  let results = (outs Attn_Tokens:$out, Attn_Rows:$lse);
  let regions = ScoreRegions;
  let assemblyFormat =
      !strconcat("$q `,` $k `,` $v ", GlobalClauses, "type($out) `,` type($lse)");
}

def Attn_AttentionGradOp : Attn_Op<"attention_grad", [
    Attn_GlobalAttention, AttrSizedOperandSegments, IsolatedFromAbove]> {
  let summary = "The gradients of `attn.attention`";
  let description = [{
    Takes an attention's operands, clauses and attributes, its results as
    `forward`, and the cotangent of its output and optionally of its `lse`. Gives
    the gradients of q, k and v, and then those of the bias, the slopes, the
    sinks and the captures of floats that it has, each in its operand's type. Of
    those after v's, one that is not used is not computed.

    Padding and queries that see no key have zero gradients. The strategy need
    not be that of the forward op.

    ```mlir
    %dq, %dk, %dv = attn.attention_grad %q, %k, %v
        forward(%out, %lse : !q, tensor<1x8x64xf32>) cotangents(%q : !q)
        segments(%ids, %ids : !ids, !ids) {causal, window = array<i64: 255, 0>}
        : !q, !kv, !kv -> !q, !kv, !kv
    ```
  }];
  let arguments = !con(GlobalArguments,
      (ins Attn_Tokens:$out, Attn_Rows:$lse, Attn_Tokens:$dout,
           Optional<Attn_Rows>:$dlse));
  let results = (outs Variadic<AnyRankedTensor>:$gradients);
  let regions = ScoreRegions;
  let assemblyFormat = !strconcat([{
    $q `,` $k `,` $v `forward` `(` $out `,` $lse `:` type($out) `,` type($lse) `)`
    `cotangents` `(` $dout (`,` $dlse^)? `:` type($dout) (`,` type($dlse)^)? `)`
  }], GlobalClauses, "type($gradients)");
  let builders = [OpBuilder<(ins "AttentionOp":$forward, "::mlir::Value":$dout,
                                 "::mlir::Value":$dlse)>];
}

def Attn_YieldOp : Attn_Op<"yield", [
    Terminator, ParentOneOf<["AttentionOp", "AttentionGradOp", "CacheAttendOp",
                             "PartialAttentionOp", "PartialGradOp",
                             "RowTotalsOp", "NeedsOp", "TileClassesOp"]>]> {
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

def Attn_CapturedOp : Attn_Op<"captured"> {
  let summary = "Reads a captured array in a score or mask function";
  let description = [{
    `number` counts the `captures` of the op that has the function. There is an
    index for each dimension. A negative one counts from the end, and is then
    clamped into range. An empty array reads as 0. f16 and bf16 are read as f32,
    and i8 as i32. A dimension has at most 2^30 items.

    ```mlir
    %apart, %apart_lse = attn.attention %q, %k, %v captures(%ids : !ids) mask_mod {
    ^bb0(%b: i32, %h: i32, %pq: i32, %pk: i32):
      %of_query = attn.captured 0[%b, %pq] : (i32, i32) -> i32
      %of_key = attn.captured 0[%b, %pk] : (i32, i32) -> i32
      %together = arith.cmpi eq, %of_query, %of_key : i32
      attn.yield %together : i1
    } : !q, !kv, !kv -> !q, tensor<1x8x64xf32>
    ```
  }];
  let arguments = (ins ConfinedAttr<I64Attr, [IntNonNegative]>:$number,
                       Variadic<AnyTypeOf<[I32, I64]>>:$indices);
  let results = (outs AnyTypeOf<[F64, F32, I1, I32, I64]>:$result);
  let assemblyFormat =
      "$number `` `[` $indices `]` attr-dict `:` functional-type($indices, $result)";
  let extraClassDeclaration = [{
    /// Null in an `attn.needs`, to which what is read is unknown.
    ::mlir::Value getCapture();
  }];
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

#endif // MESHATTN_DIALECT_ATTN_IR_ATTNOPS_TD
