// A feature that a declaration leaves out costs its kernel nothing: no
// parameter, no register and no branch. The features' sizes and tensors are
// parameters.

#include "Kernels/Attention/Slice.h"
#include "Kernels/Cache/Cache.h"

using namespace mlir;

namespace meshattn::kernels {

LogicalResult verifyMaskFunction(Region &function) {
  if (function.empty())
    return success();
  Builder types(function.getContext());
  SmallVector<Type> indices(4, types.getI32Type());
  return verifyFunction(function, "mask_mod",
                        types.getFunctionType(indices, types.getI1Type()));
}

LogicalResult verifyAttentionDeclaration(Operation *op) {
  auto attention = cast<AttentionDeclaration>(op);
  Builder types(op);
  Type i32 = types.getI32Type(), f32 = types.getF32Type();
  Region &score = attention.getScoreMod();
  auto ofScore = types.getFunctionType({f32, i32, i32, i32, i32}, f32);
  if (failed(verifyMaskFunction(attention.getMaskMod())) ||
      failed(verifyCaptures(op)))
    return failure();
  for (int64_t number : captureGradsOf(attention))
    if (llvm::none_of(score.getOps<CapturedOp>(), [&](CapturedOp read) {
          return read.getNumberAttr().getInt() == number &&
                 read.getType().isFloat();
        }))
      return op->emitOpError() << "has no gradient for capture " << number
                               << ", as its score_mod reads no floats of it";
  if (score.empty())
    return success();
  return verifyFunction(score, "score_mod", ofScore,
                        attention.isBackward()
                            ? differentiatedArguments(attention)
                            : SmallVector<unsigned>());
}

static std::string nameOf(AttentionDeclaration op, StringRef kind) {
  auto hashed = [](StringRef word, Region &function) -> std::string {
    if (function.empty())
      return "";
    return llvm::formatv("{0}_{1:x-16}", word, hashFunction(function));
  };
  std::optional<Type> bias = op.getBias(), writes = op.getWrites();
  std::string captureGrads;
  for (int64_t number : captureGradsOf(op))
    captureGrads = joinWords(captureGrads, gradientOfCapture(number));
  return joinWords(
      kind, op.getType(), "d" + Twine(op.getHeadSize()),
      "v" + Twine(op.getValueSize()), onlyIf(op.getCausal(), "causal"),
      onlyIf(op.getWindow(), "window"), onlyIf(op.getMask(), "mask"),
      hashed("mask_mod", op.getMaskMod()), onlyIf(op.getClassed(), "classed"),
      onlyIf(op.getSoftcap(), "softcap"), bias ? joinWords("bias", *bias) : "",
      onlyIf(op.getAlibi(), "alibi"), hashed("score_mod", op.getScoreMod()),
      onlyIf(op.getDropout(), "dropout"),
      onlyIf(op.getDeterministic(), "deterministic"),
      onlyIf(op.getDlse(), "dlse"), onlyIf(op.getBiasGrad(), "dbias"),
      onlyIf(op.getAlibiGrad(), "dslopes"), captureGrads,
      writes ? (writes->isF32() ? "written" : "rounded") : "",
      onlyIf(op.isBackward() && op.getFinalizes(), "final"),
      onlyIf(op.getSinks(), "sinks"), onlyIf(op.getAccumulates(), "resumed"),
      onlyIf(!op.isBackward() && !op.getFinalizes(), "partial"),
      CacheFormat::of(op).words(), onlyIf(op.getUntagged(), "untagged"),
      onlyIf(op.getCounted(), "counted"), onlyIf(op.getListed(), "listed"),
      onlyIf(op.getRagged(), "ragged"));
}

static Signature sharedParameters(AttentionDeclaration op) {
  using enum Parameter::Kind;
  bool bias = op.getBias().has_value();
  Signature all({"q", "k", "v"}, {},
                {"batch", "queries", "keys", "heads", "kv_heads", "group",
                 "head_offset", "kv_head_offset", "batch_offset"});
  for (StringRef tensor : {"q", "k", "v", "out"})
    all.addStrides(tensor);
  if (!op.getUntagged())
    all.add(Input, {"q_tags", "kv_tags", "q_bounds", "kv_bounds"})
        .add(Integer, {"q_tag_rows", "kv_tag_rows"});
  all.add(Input, {onlyIf(bias, "bias"), onlyIf(op.getMask(), "mask")});
  for (auto [has, tensor] : {std::pair(bias, "bias"), {op.getMask(), "mask"}})
    if (has)
      all.addStrides(tensor, {"batch", "head", "query", "key"});
  addCaptures(all, op);
  if (op.getClassed())
    all.add(Input, {"classes"}).add(Integer, ClassPlane::kShape);
  all.add(Input, {onlyIf(op.getCounted(), "key_counts")});
  if (op.getListed())
    all.add(Input, {"slots"}).add(Integer, {"lists", "length"});
  if (op.getWindow())
    all.add(Integer, {"window_left", "window_right"});
  if (op.getAlibi())
    all.add(Input, {"alibi_slopes"}).add(Integer, {"total_heads"});
  all.add(Real, {"scale", onlyIf(op.getSoftcap(), "softcap")});
  if (op.getDropout())
    all.add(Input, {"seed"}).add(Real, {"dropout"});
  if (op.isBackward())
    all.add(Input, {"dout", "lse", "delta", onlyIf(op.getDlse(), "dlse")})
        .add(Integer, {"real_batch", "real_heads"});
  return all;
}

static Attribute workOf(AttentionDeclaration op) {
  using enum Trait;
  bool bias = op.getBias().has_value(), drops = op.getDropout();
  // In decoding, this trait also has each head's tiles classed apart.
  bool longMask =
      !op.getMaskMod().empty() || (op.getClassed() && isa<DecodeOp>(*op));
  auto reads = [](Region &function) {
    return !function.getOps<CapturedOp>().empty();
  };
  Trait traits = {};
  for (auto [trait, holds] :
       {std::pair(Decodes, isa<DecodeOp>(*op)),
        {Differentiates, op.isBackward()},
        {Accumulates, op.getAccumulates()},
        {Finalizes, op.getFinalizes()},
        {Strided, op.getStrided()},
        {Deterministic, op.getDeterministic()},
        {Triangular, op.getCausal()},
        {Banded, op.getWindow()},
        {MaskReads, op.getMask() || reads(op.getMaskMod())},
        {ScoreReads, bias || reads(op.getScoreMod())},
        {LongMask, longMask},
        {LongScore, op.getSoftcap() || !captureGradsOf(op).empty()},
        {AlwaysTags, scoresNeedTags(op) || drops},
        {RowIndices, drops},
        {ColumnIndices, bias || op.getMask() || drops}})
    traits = bitEnumSet(traits, trait, holds);
  return AttentionWorkAttr::get(op.getContext(), op.getType(), op.getHeadSize(),
                                op.getValueSize(),
                                CacheFormat::of(op).storedType(op.getType()),
                                op.getWrites().value_or(Type()), traits);
}

Kernel attentionKernel(AttentionDeclaration op, StringRef kind) {
  return {std::bind_front(nameOf, op, kind), sharedParameters(op), workOf(op)};
}

} // namespace meshattn::kernels
