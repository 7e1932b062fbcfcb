//===- Emit.h - Expressions that build IR as they are evaluated -----------===//
//
// Generators write `x * y + 1` and `emit.loop(...)`, and so read like the code
// they generate. C++ control flow runs while generating and unrolls; the
// Emitter's runs in the kernel.
//
// Integers are signed. A literal takes the type of the other operand, and a
// scalar is broadcast to meet a vector. Nothing else converts implicitly.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_DIALECT_TILE_BUILDER_EMIT_H
#define MESHATTN_LIB_DIALECT_TILE_BUILDER_EMIT_H

#include "mlir/IR/Builders.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/StringMap.h"

#include <concepts>
#include <variant>

namespace meshattn::kernels {

class Emitter;

/// A scalar, a one-dimensional vector, a tile or an address in the kernel.
class Expr {
public:
  Expr() = default;
  Expr(Emitter &emitter, mlir::Value value) : owner(&emitter), ssa(value) {}

  operator mlir::Value() const { return ssa; }
  mlir::Value value() const { return ssa; }
  Emitter &emitter() const { return *owner; }
  mlir::Type type() const { return ssa.getType(); }
  mlir::Type elementType() const { return mlir::getElementTypeOrSelf(ssa); }
  /// 1 for a scalar.
  int64_t lanes() const {
    auto vector = mlir::dyn_cast<mlir::VectorType>(type());
    return vector ? vector.getNumElements() : 1;
  }

  /// Converts each element. Integers are sign-extended, except for i1.
  Expr to(mlir::Type element) const;
  Expr zeroExtend(mlir::Type element) const;
  /// The same bits as another type. A scalar `type` of the elements' width
  /// applies to each element.
  Expr bitcast(mlir::Type type) const;
  /// Repeats a scalar. One lane leaves it a scalar.
  Expr broadcast(int64_t lanes) const;
  Expr lane(int64_t index) const;

private:
  Emitter *owner = nullptr;
  mlir::Value ssa;
};

using Exprs = llvm::SmallVector<Expr, 4>;

/// An expression, or a literal that has no type yet.
class Operand {
public:
  Operand(Expr expr) : held(expr) {}
  Operand(std::integral auto value) : held(static_cast<int64_t>(value)) {}
  Operand(std::floating_point auto value) : held(static_cast<double>(value)) {}

  /// Null for a literal.
  const Expr *expr() const { return std::get_if<Expr>(&held); }
  /// A literal becomes a constant of `type`, and a scalar is broadcast to it.
  Expr as(Emitter &emitter, mlir::Type type) const;

private:
  std::variant<Expr, int64_t, double> held;
};

// At least one operand of each is an expression. Division truncates, `>>` is
// logical, and of the float comparisons only `!=` holds for NaN.
Expr operator+(Operand a, Operand b);
Expr operator-(Operand a, Operand b);
Expr operator*(Operand a, Operand b);
Expr operator/(Operand a, Operand b);
Expr operator%(Operand a, Operand b);
Expr operator&(Operand a, Operand b);
Expr operator|(Operand a, Operand b);
Expr operator^(Operand a, Operand b);
Expr operator<<(Operand a, Operand b);
Expr operator>>(Operand a, Operand b);
Expr operator==(Operand a, Operand b);
Expr operator!=(Operand a, Operand b);
Expr operator<(Operand a, Operand b);
Expr operator<=(Operand a, Operand b);
Expr operator>(Operand a, Operand b);
Expr operator>=(Operand a, Operand b);
Expr operator-(Expr value);
/// Negates an i1.
inline Expr operator!(Expr condition) { return condition ^ 1; }

/// For floats these return the other operand where one is NaN.
Expr min(Operand a, Operand b);
Expr max(Operand a, Operand b);
/// For a dividend that is not negative and a positive divisor.
Expr ceilDiv(Expr dividend, Operand divisor);
Expr select(Expr condition, Operand ifTrue, Operand ifFalse);
/// `a * b + c`, rounded once where the target has the instruction.
Expr fma(Operand a, Operand b, Operand c);
Expr abs(Expr x);

/// A `!tile.ptr` or an `!llvm.ptr`, with the type of what it points to.
/// Offsets count elements; a literal one is an i64.
struct Pointer {
  Expr address;
  mlir::Type element;

  Pointer operator+(Operand offset) const;
  Pointer as(mlir::Type other) const { return {address, other}; }
  unsigned bytes() const { return element.getIntOrFloatBitWidth() / 8; }
  /// Loads a scalar, or a vector of `lanes`. `alignment` is in bytes, and 0
  /// means that of one element.
  Expr load(Operand offset = 0, int64_t lanes = 1,
            unsigned alignment = 0) const;
  void store(Operand offset, Expr value, unsigned alignment = 0) const;
};

/// A kernel's parameters, by the names that Kernel::parameters gives them.
class Arguments {
public:
  Arguments() = default;
  /// `others` gives those that have not been added.
  Arguments(Emitter &emit, llvm::function_ref<Expr(llvm::StringRef)> others)
      : owner(&emit), others(others) {}

  void add(llvm::StringRef name, Expr value) {
    values[name] = value;
    owner = &value.emitter();
  }
  Emitter &emitter() const { return *owner; }
  /// An i64, an f64 or an address.
  Expr operator[](llvm::StringRef name) const {
    return others && !values.contains(name) ? others(name) : values.at(name);
  }
  Pointer buffer(llvm::StringRef name, mlir::Type element) const {
    return {(*this)[name], element};
  }

private:
  Emitter *owner = nullptr;
  llvm::StringMap<Expr> values;
  llvm::function_ref<Expr(llvm::StringRef)> others;
};

/// A builder with one location. Expressions refer to it, so it cannot move.
class Emitter : public mlir::ImplicitLocOpBuilder {
public:
  explicit Emitter(mlir::MLIRContext *context)
      : ImplicitLocOpBuilder(mlir::UnknownLoc::get(context), context) {}
  Emitter(const Emitter &) = delete;
  Emitter &operator=(const Emitter &) = delete;

  Expr wrap(mlir::Value value) { return {*this, value}; }
  Exprs wrapAll(mlir::ValueRange values) {
    return llvm::map_to_vector(values, [&](auto one) { return wrap(one); });
  }

  /// Builds an op that has one result, folding it where it can.
  template <typename Op, typename... Args>
  Expr make(Args &&...args) {
    return wrap(createOrFold<Op>(std::forward<Args>(args)...));
  }

  /// `type` may be a vector.
  Expr constant(mlir::Type type, Operand literal) {
    return literal.as(*this, type);
  }
  Expr i32(int64_t value) { return constant(getI32Type(), value); }
  Expr i64(int64_t value) { return constant(getI64Type(), value); }
  Expr f32(double value) { return constant(getF32Type(), value); }
  Expr boolean(bool value) { return constant(getI1Type(), value); }

  /// Counts from `begin` up to `end`. The index has the type of whichever
  /// bound is an expression, or else is an i64.
  void loop(Operand begin, Operand end, Operand step,
            llvm::function_ref<void(Expr)> body);
  /// Likewise, passing values from each turn to the next, and returns the last.
  Exprs loop(Operand begin, Operand end, Operand step,
             llvm::ArrayRef<Expr> initial,
             llvm::function_ref<Exprs(Expr, Exprs)> body);
  Exprs loopWhile(llvm::ArrayRef<Expr> initial,
                  llvm::function_ref<Expr(Exprs)> condition,
                  llvm::function_ref<Exprs(Exprs)> body);

  void when(Expr condition, llvm::function_ref<void()> then,
            llvm::function_ref<void()> otherwise = nullptr);
  /// Returns the values of the branch taken.
  Exprs choose(Expr condition, llvm::function_ref<Exprs()> then,
               llvm::function_ref<Exprs()> otherwise);

  /// Set by a lowering that has reported what it cannot do, and has gone on.
  bool hasFailed = false;
};

/// A vector of `element`, or for one lane `element` itself.
inline mlir::Type withLanes(mlir::Type element, int64_t lanes) {
  return lanes == 1 ? element : mlir::VectorType::get({lanes}, element);
}

inline llvm::SmallVector<mlir::Value> unwrap(llvm::ArrayRef<Expr> exprs) {
  return {exprs.begin(), exprs.end()};
}

inline llvm::SmallVector<mlir::Type> typesOf(llvm::ArrayRef<Expr> exprs) {
  return llvm::map_to_vector(exprs, std::mem_fn(&Expr::type));
}

using Body = llvm::function_ref<Exprs(Exprs)>;
/// Fills `region` with what `body` emits for arguments of these types, and
/// returns what that does.
Exprs buildBlock(Emitter &emit, mlir::Region &region, mlir::TypeRange types,
                 Body body);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_DIALECT_TILE_BUILDER_EMIT_H
