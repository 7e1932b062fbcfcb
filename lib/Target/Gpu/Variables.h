//===- Variables.h - Expressions that a loop or a branch assigns to -------===//
//
//   Expr sum = emit.i32(0);
//   Variables(emit, sum).loop(0, 8, 1, [&](Expr index) { sum = sum + index; });
//
// In a body they hold what the turn starts with, and afterwards the result.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_GPU_VARIABLES_H
#define MESHATTN_LIB_TARGET_GPU_VARIABLES_H

#include "Target/Fragment.h"

namespace meshattn::kernels::gpu {

class Variables {
public:
  using Body = llvm::function_ref<void()>;

  /// Each is an expression, a fragment that keeps its shape, other variables,
  /// or a struct whose `fields()` tie some of those.
  explicit Variables(Emitter &emit, auto &...each) : emit(emit) {
    (add(each), ...);
  }

  Exprs values() const {
    Exprs all;
    for (Place place : places)
      if (auto *tile = llvm::dyn_cast<Fragment *>(place))
        all.append(tile->values());
      else
        all.push_back(*llvm::cast<Expr *>(place));
    return all;
  }

  void assign(llvm::ArrayRef<Expr> all) const {
    for (Place place : places)
      if (auto *tile = llvm::dyn_cast<Fragment *>(place)) {
        *tile = tile->with(all);
        all = all.drop_front(tile->values().size());
      } else {
        *llvm::cast<Expr *>(place) = all.consume_front();
      }
  }

  void loop(Operand begin, Operand end, Operand step,
            llvm::function_ref<void(Expr)> body) const {
    assign(emit.loop(begin, end, step, values(),
                     [&](Expr index, const Exprs &held) {
                       return run(held, [&] { body(index); });
                     }));
  }

  void loopWhile(llvm::function_ref<Expr()> condition, Body body) const {
    auto goesOn = [&](const Exprs &held) {
      assign(held);
      return condition();
    };
    assign(emit.loopWhile(values(), goesOn,
                          [&](const Exprs &held) { return run(held, body); }));
  }

  void when(Expr condition, Body then, Body otherwise = nullptr) const {
    Exprs before = values();
    assign(emit.choose(
        condition, [&] { return run(before, then); },
        [&] { return otherwise ? run(before, otherwise) : before; }));
  }

private:
  using Place = llvm::PointerUnion<Expr *, Fragment *>;

  void add(Expr &value) { places.push_back(&value); }
  void add(Fragment &tile) { places.push_back(&tile); }
  void add(const Variables &others) { places.append(others.places); }
  template <typename Struct>
    requires requires(Struct some) { some.fields(); }
  void add(Struct &some) {
    std::apply([&](auto &...each) { (this->add(each), ...); }, some.fields());
  }

  Exprs run(const Exprs &start, Body body) const {
    assign(start);
    body();
    return values();
  }

  Emitter &emit;
  llvm::SmallVector<Place> places;
};

} // namespace meshattn::kernels::gpu

#endif // MESHATTN_LIB_TARGET_GPU_VARIABLES_H
