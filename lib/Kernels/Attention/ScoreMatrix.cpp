#include "Kernels/Attention/ScoreMatrix.h"

using namespace mlir;

namespace meshattn::kernels {

ScoreMatrix::ScoreMatrix(const Arguments &arguments, StringRef name, Expr batch,
                         Expr head)
    : queries(arguments["queries"]), keys(arguments["keys"]),
      first(arguments.buffer(name, batch.emitter().getF32Type()) +
            (batch * arguments["heads"] + head) * queries * keys) {}

static Fragment sumAlong(function_ref<Pointer(Expr)> place, Expr count,
                         double absent, const Fragment &zeros,
                         ScoreMatrix::Term term) {
  Emitter &emit = count.emitter();
  auto as = [](Type type, const Fragment &tile) {
    return map([&](Expr value) { return value.to(type); }, tile);
  };
  auto addToken = [&](Expr token, const Exprs &sums) {
    Expr element = place(token).load();
    return emit.choose(
        element != absent,
        [&] {
          return (zeros.with(sums) + term(token, Fragment::of(element)))
              .values();
        },
        [&] { return sums; });
  };
  Type f64 = emit.getF64Type();
  auto addBlock = [&](Expr begin, const Exprs &sums) {
    Exprs block = emit.loop(begin, min(begin + kBlockTokens, count), 1,
                            zeros.values(), addToken);
    return (zeros.with(sums) + as(f64, zeros.with(block))).values();
  };
  Exprs sums =
      emit.loop(0, count, kBlockTokens, as(f64, zeros).values(), addBlock);
  return as(emit.getF32Type(), zeros.with(sums));
}

Fragment ScoreMatrix::sumOverKeys(Expr query, double absent,
                                  const Fragment &zeros, Term term) const {
  return sumAlong([&](Expr key) { return at(query, key); }, keys, absent, zeros,
                  term);
}

Fragment ScoreMatrix::sumOverQueries(Expr key, double absent,
                                     const Fragment &zeros, Term term) const {
  return sumAlong([&](Expr query) { return at(query, key); }, queries, absent,
                  zeros, term);
}

} // namespace meshattn::kernels
