#include "Kernels/Attention/AttentionConfig.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace meshattn::kernels {

LogicalResult verifyAttentionDeclaration(Operation *op) {
  auto attention = cast<AttentionDeclaration>(op);
  Builder types(op);
  Type i32 = types.getI32Type(), f32 = types.getF32Type();
  Region &score = attention.getScoreMod(), &mask = attention.getMaskMod();
  auto ofScore = types.getFunctionType({f32, i32, i32, i32, i32}, f32);
  auto ofMask = types.getFunctionType({i32, i32, i32, i32}, types.getI1Type());
  if (!mask.empty() && failed(UserFunction::verify(mask, "mask_mod", ofMask)))
    return failure();
  return score.empty() ? success()
                       : UserFunction::verify(score, "score_mod", ofScore,
                                              attention.isBackward());
}

AttentionConfig AttentionConfig::of(AttentionDeclaration op) {
  auto function = [](Region &region) {
    return region.empty() ? std::nullopt : std::optional(UserFunction(region));
  };
  return {.type = op.getType(),
          .headSize = static_cast<int64_t>(op.getHeadSize()),
          .valueSize = static_cast<int64_t>(op.getValueSize()),
          .visibility = {.causal = op.getCausal(),
                         .window = op.getWindow(),
                         .tensor = op.getMask(),
                         .function = function(op.getMaskMod())},
          .softcap = op.getSoftcap(),
          .bias = op.getBias().value_or(Type()),
          .alibi = op.getAlibi(),
          .scoreFunction = function(op.getScoreMod()),
          .dropout = op.getDropout()};
}

std::string AttentionConfig::sharedSuffix() const {
  std::string text = llvm::formatv("_{0}_d{1}_v{2}", type, headSize, valueSize);
  auto flag = [&](bool isSet, StringRef word) { text += isSet ? word : ""; };
  auto function = [&](const std::optional<UserFunction> &user, StringRef word) {
    if (user)
      text += llvm::formatv("_{0}_{1:x-16}", word, user->hash());
  };
  flag(visibility.causal, "_causal");
  flag(visibility.window, "_window");
  flag(visibility.tensor, "_mask");
  function(visibility.function, "mask_mod");
  flag(softcap, "_softcap");
  if (bias)
    text += llvm::formatv("_bias_{0}", bias);
  flag(alibi, "_alibi");
  function(scoreFunction, "score_mod");
  flag(dropout, "_dropout");
  return text;
}

AttentionWorkAttr AttentionConfig::work(Trait own, Type stored,
                                        Type writes) const {
  using enum Trait;
  for (auto [trait, holds] :
       {std::pair(Triangular, visibility.causal),
        {Banded, visibility.window},
        {MaskReads, visibility.tensor},
        {ScoreReads, bool(bias)},
        {LongMask, bool(visibility.function)},
        {LongScore, softcap},
        {AlwaysTags, scoresNeedTags() || dropout},
        {RowIndices, dropout},
        {ColumnIndices, bias || visibility.tensor || dropout}})
    own = bitEnumSet(own, trait, holds);
  return AttentionWorkAttr::get(type.getContext(), type, headSize, valueSize,
                                stored, writes, own);
}

std::vector<Parameter>
AttentionConfig::withShared(ArrayRef<Parameter> own) const {
  using enum Parameter::Kind;
  std::vector<Parameter> all;
  auto add = [&](Parameter::Kind kind, ArrayRef<std::string> names) {
    for (const std::string &name : names)
      all.push_back({name, kind});
  };
  add(Input, {"q", "k", "v", "q_tags", "kv_tags", "q_bounds", "kv_bounds"});
  SmallVector<std::string> pairTensors;
  if (bias)
    pairTensors.push_back("bias");
  if (visibility.tensor)
    pairTensors.push_back("mask");
  add(Input, pairTensors);
  add(Integer, {"batch", "queries", "keys", "heads", "kv_heads", "group",
                "head_offset", "kv_head_offset", "batch_offset"});
  for (const std::string tensor : {"q", "k", "v", "out"})
    add(Integer, {tensor + "_batch_stride", tensor + "_token_stride",
                  tensor + "_head_stride"});
  add(Integer, {"q_tag_rows", "kv_tag_rows"});
  for (const std::string &tensor : pairTensors)
    add(Integer, {tensor + "_batch_stride", tensor + "_head_stride",
                  tensor + "_query_stride", tensor + "_key_stride"});
  if (visibility.window)
    add(Integer, {"window_left", "window_right"});
  if (alibi) {
    add(Input, {"alibi_slopes"});
    add(Integer, {"total_heads"});
  }
  add(Real, {"scale"});
  if (softcap)
    add(Real, {"softcap"});
  if (dropout) {
    add(Input, {"seed"});
    add(Real, {"dropout"});
  }
  llvm::append_range(all, own);

  std::vector<Parameter> ordered;
  for (Parameter::Kind kind : {Input, Output, Integer, Real})
    llvm::copy_if(all, std::back_inserter(ordered),
                  [&](const Parameter &one) { return one.kind == kind; });
  return ordered;
}

} // namespace meshattn::kernels
