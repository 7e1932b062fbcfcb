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
  }];
  let dependentDialects = ["::meshattn::spmd::SpmdDialect"];
  let hasOperationAttrVerify = 1;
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

def Attn_AttentionOp : Attn_Op<"attention"> {
  let summary = "Scaled dot-product attention on global tensors";
  let description = [{
    `q` is `[B, Sq, H, D]`, `k` is `[B, Sk, Hkv, D]` and `v` is
    `[B, Sk, Hkv, Dv]`, all of one type. H is a multiple of Hkv, and query head h
    reads KV head `h / (H / Hkv)`. `out` is `[B, Sq, H, Dv]`. `lse`, the natural
    logarithm of the softmax's denominator, is `[B, H, Sq]`.

    Key j is at position j and query i at `i + Sk - Sq`. With `causal`, a query
    sees the keys at or before its position. A query that sees no key gives 0,
    and an `lse` of -inf. `scale` defaults to `1 / sqrt(D)`.

    `strategy` says how sharded keys meet their queries: `"auto"` (the default)
    or `"all_gather"`.

    ```mlir
    %out, %lse = attn.attention %q, %k, %v {causal, scale = 0.125 : f32}
        : !q, !kv, !kv -> !q, tensor<1x8x64xf32>
    ```
  }];
  let arguments = (ins Attn_Tokens:$q, Attn_Tokens:$k, Attn_Tokens:$v,
                       UnitAttr:$causal, OptionalAttr<F32Attr>:$scale,
                       OptionalAttr<StrAttr>:$strategy);
  let results = (outs Attn_Tokens:$out, Attn_Rows:$lse);
  let assemblyFormat = [{
    $q `,` $k `,` $v attr-dict `:` type($q) `,` type($k) `,` type($v)
    `->` type($out) `,` type($lse)
  }];
  let extraClassDeclaration = [{
    float getScaleOrDefault();
  }];
}

def Attn_TagsOp : Attn_Op<"tags"> {
  let summary = "The tags of one device's tokens";
  let description = [{
    A sequence of `size` tokens is dealt to `devices` in `order`, and this gives
    the tags of share number `piece`. A token's position is its index plus
    `position_offset`, and its segment is 0.

    ```mlir
    %tags = attn.tags %c0 {size = 64, devices = 1} : tensor<1x3x64xi32>
    ```
  }];
  let arguments = (ins Index:$piece,
                       ConfinedAttr<I64Attr, [IntNonNegative]>:$size,
                       ConfinedAttr<I64Attr, [IntPositive]>:$devices,
                       Spmd_DefaultOrder:$order,
                       DefaultValuedAttr<I64Attr, "0">:$position_offset);
  let results = (outs Attn_Tags:$tags);
  let assemblyFormat = "$piece attr-dict `:` type($tags)";
  let extraClassDeclaration = [{
    ::meshattn::spmd::Placement getPlacement();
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
    : Attn_Op<"partial_attention", [AllTypesMatch<["max", "sum"]>]> {
  let summary = "Attention over some of the keys";
  let description = [{
    Gives the partial of `q` over `k` and `v`, merged with the partial `after`
    if there is one. The offsets are the global numbers of the first batch row,
    query head and KV head here; global query head h reads KV head `h / group`.

    ```mlir
    %acc, %max, %sum = attn.partial_attention %q, %k, %v
        tags(%tags, %tags : tensor<1x3x64xi32>, tensor<1x3x64xi32>)
        bounds(%bounds, %bounds : tensor<1x4x4xi32>, tensor<1x4x4xi32>)
        offsets(%c0, %c0, %c0) {causal, group = 4, scale = 0.125 : f32}
        : !q, !kv, !kv -> tensor<1x64x8x32xf32>, tensor<1x8x64xf32>
    ```
  }];
  let arguments = (ins Attn_Tokens:$q, Attn_Tokens:$k, Attn_Tokens:$v,
                       Attn_Tags:$q_tags, Attn_Tags:$kv_tags,
                       Attn_Bounds:$q_bounds, Attn_Bounds:$kv_bounds,
                       Index:$batch_offset, Index:$head_offset,
                       Index:$kv_head_offset, Variadic<AnyRankedTensor>:$after,
                       UnitAttr:$causal, F32Attr:$scale,
                       ConfinedAttr<I64Attr, [IntPositive]>:$group);
  let results = (outs Attn_Accumulator:$acc, Attn_Rows:$max, Attn_Rows:$sum);
  let assemblyFormat = [{
    $q `,` $k `,` $v
    `tags` `(` $q_tags `,` $kv_tags `:` type($q_tags) `,` type($kv_tags) `)`
    `bounds` `(` $q_bounds `,` $kv_bounds `:` type($q_bounds) `,` type($kv_bounds) `)`
    `offsets` `(` $batch_offset `,` $head_offset `,` $kv_head_offset `)`
    (`after` `(` $after^ `:` type($after) `)`)?
    attr-dict `:` type($q) `,` type($k) `,` type($v) `->` type($acc) `,` type($max)
  }];
}

def Attn_FinalizeOp
    : Attn_Op<"finalize", [AllTypesMatch<["max", "sum", "lse"]>]> {
  let summary = "Turns a partial over all the keys into attention's results";
  let description = [{
    `out` is `acc / sum`, or 0 where `sum` is 0, and `lse` is `max + log(sum)`.

    ```mlir
    %final, %final_lse = attn.finalize %acc, %max, %sum
        : tensor<1x64x8x32xf32> -> !q, tensor<1x8x64xf32>
    ```
  }];
  let arguments = (ins Attn_Accumulator:$acc, Attn_Rows:$max, Attn_Rows:$sum);
  let results = (outs Attn_Tokens:$out, Attn_Rows:$lse);
  let assemblyFormat = [{
    $acc `,` $max `,` $sum attr-dict `:` type($acc) `->` type($out) `,` type($lse)
  }];
}

#endif // MESHATTN_DIALECT_ATTN_IR_ATTNOPS_TD
