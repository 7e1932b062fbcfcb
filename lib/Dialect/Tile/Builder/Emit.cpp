#include "Dialect/Tile/Builder/Emit.h"

#include "Dialect/Tile/Builder/Tiles.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

using namespace mlir;

namespace meshattn::kernels {

Type withLanes(Type element, int64_t lanes) {
  return lanes == 1 ? element : VectorType::get({lanes}, element);
}

SmallVector<Value> unwrap(ArrayRef<Expr> exprs) {
  return {exprs.begin(), exprs.end()};
}

//===----------------------------------------------------------------------===//
// Expressions
//===----------------------------------------------------------------------===//

Type Expr::elementType() const { return getElementTypeOrSelf(ssa); }

int64_t Expr::lanes() const {
  auto vector = dyn_cast<VectorType>(type());
  return vector ? vector.getNumElements() : 1;
}

Expr Expr::to(Type element) const {
  Type from = elementType();
  Type result = withLanes(element, lanes());
  if (from == element)
    return *this;
  if (tile::isTile(ssa))
    return map([&](Expr one) { return one.to(element); }, *this);
  if (from.isIndex() || element.isIndex())
    return owner->make<arith::IndexCastOp>(result, ssa);
  if (from.isInteger() && element.isFloat())
    return owner->make<arith::SIToFPOp>(result, ssa);
  if (from.isFloat() && element.isInteger())
    return owner->make<arith::FPToSIOp>(result, ssa);
  bool widens = from.getIntOrFloatBitWidth() < element.getIntOrFloatBitWidth();
  if (from.isFloat())
    return widens ? owner->make<arith::ExtFOp>(result, ssa)
                  : owner->make<arith::TruncFOp>(result, ssa);
  if (from.isInteger(1))
    return zeroExtend(element);
  return widens ? owner->make<arith::ExtSIOp>(result, ssa)
                : owner->make<arith::TruncIOp>(result, ssa);
}

Expr Expr::zeroExtend(Type element) const {
  return owner->make<arith::ExtUIOp>(withLanes(element, lanes()), ssa);
}

Expr Expr::bitcast(Type target) const {
  if (target.isIntOrFloat() &&
      target.getIntOrFloatBitWidth() == elementType().getIntOrFloatBitWidth())
    return owner->make<arith::BitcastOp>(withLanes(target, lanes()), ssa);
  return owner->make<LLVM::BitcastOp>(target, ssa);
}

Expr Expr::broadcast(int64_t count) const {
  if (count == lanes())
    return *this;
  return owner->make<vector::BroadcastOp>(withLanes(type(), count), ssa);
}

Expr Expr::lane(int64_t index) const {
  return owner->make<vector::ExtractOp>(ssa, index);
}

Expr Operand::as(Emitter &emitter, Type type) const {
  auto vector = dyn_cast<VectorType>(type);
  if (const Expr *value = expr())
    return vector ? value->broadcast(vector.getNumElements()) : *value;

  Type element = getElementTypeOrSelf(type);
  const auto *integer = std::get_if<int64_t>(&held);
  TypedAttr attribute;
  if (element.isFloat()) {
    attribute = FloatAttr::get(element, integer ? static_cast<double>(*integer)
                                                : std::get<double>(held));
  } else {
    unsigned width = element.isIndex() ? 64 : element.getIntOrFloatBitWidth();
    attribute = IntegerAttr::get(
        element, APInt(64, std::get<int64_t>(held)).trunc(width));
  }
  if (vector)
    attribute = DenseElementsAttr::get(vector, Attribute(attribute));
  return emitter.wrap(arith::ConstantOp::create(emitter, attribute));
}

/// Gives the operands one type, of at least `lanes` lanes.
static Exprs unify(ArrayRef<Operand> operands, int64_t lanes = 1) {
  Expr model;
  for (const Operand &operand : operands) {
    if (const Expr *expr = operand.expr()) {
      assert((!model.value() || model.elementType() == expr->elementType()) &&
             "operands differ in type");
      model = *expr;
      lanes = std::max(lanes, expr->lanes());
    }
  }
  assert(model.value() && "literals alone have no type");
  Type type = withLanes(model.elementType(), lanes);
  return llvm::map_to_vector(operands, [&](const Operand &operand) {
    return operand.as(model.emitter(), type);
  });
}

template <typename IntegerOp, typename FloatOp = IntegerOp>
static Expr binary(Operand left, Operand right) {
  Exprs both = unify({left, right});
  Emitter &emit = both[0].emitter();
  if (both[0].elementType().isFloat())
    return emit.make<FloatOp>(both[0].value(), both[1].value());
  return emit.make<IntegerOp>(both[0].value(), both[1].value());
}

using IntegerTest = arith::CmpIPredicate;
using FloatTest = arith::CmpFPredicate;

static Expr compare(Operand left, Operand right, IntegerTest integerTest,
                    FloatTest floatTest) {
  Exprs both = unify({left, right});
  Emitter &emit = both[0].emitter();
  if (both[0].elementType().isFloat())
    return emit.make<arith::CmpFOp>(floatTest, both[0], both[1]);
  return emit.make<arith::CmpIOp>(integerTest, both[0], both[1]);
}

Expr operator+(Operand left, Operand right) {
  return binary<arith::AddIOp, arith::AddFOp>(left, right);
}
Expr operator-(Operand left, Operand right) {
  return binary<arith::SubIOp, arith::SubFOp>(left, right);
}
Expr operator*(Operand left, Operand right) {
  return binary<arith::MulIOp, arith::MulFOp>(left, right);
}
Expr operator/(Operand left, Operand right) {
  return binary<arith::DivSIOp, arith::DivFOp>(left, right);
}
Expr operator%(Operand left, Operand right) {
  return binary<arith::RemSIOp>(left, right);
}
Expr operator&(Operand left, Operand right) {
  return binary<arith::AndIOp>(left, right);
}
Expr operator|(Operand left, Operand right) {
  return binary<arith::OrIOp>(left, right);
}
Expr operator^(Operand left, Operand right) {
  return binary<arith::XOrIOp>(left, right);
}
Expr operator<<(Operand left, Operand right) {
  return binary<arith::ShLIOp>(left, right);
}
Expr operator>>(Operand left, Operand right) {
  return binary<arith::ShRUIOp>(left, right);
}
Expr operator==(Operand left, Operand right) {
  return compare(left, right, IntegerTest::eq, FloatTest::OEQ);
}
Expr operator!=(Operand left, Operand right) {
  return compare(left, right, IntegerTest::ne, FloatTest::UNE);
}
Expr operator<(Operand left, Operand right) {
  return compare(left, right, IntegerTest::slt, FloatTest::OLT);
}
Expr operator<=(Operand left, Operand right) {
  return compare(left, right, IntegerTest::sle, FloatTest::OLE);
}
Expr operator>(Operand left, Operand right) {
  return compare(left, right, IntegerTest::sgt, FloatTest::OGT);
}
Expr operator>=(Operand left, Operand right) {
  return compare(left, right, IntegerTest::sge, FloatTest::OGE);
}

Expr operator-(Expr value) {
  if (value.elementType().isFloat())
    return value.emitter().make<arith::NegFOp>(value.value());
  return 0 - value;
}
Expr operator!(Expr condition) { return condition ^ 1; }

Expr min(Operand left, Operand right) {
  return binary<arith::MinSIOp, arith::MinNumFOp>(left, right);
}
Expr max(Operand left, Operand right) {
  return binary<arith::MaxSIOp, arith::MaxNumFOp>(left, right);
}

Expr ceilDiv(Expr dividend, Operand divisor) {
  Expr by = divisor.as(dividend.emitter(), dividend.type());
  return binary<arith::DivUIOp>(dividend + (by - 1), by);
}

Expr select(Expr condition, Operand ifTrue, Operand ifFalse) {
  Exprs both = unify({ifTrue, ifFalse}, condition.lanes());
  return condition.emitter().make<arith::SelectOp>(condition, both[0], both[1]);
}

Expr fma(Operand a, Operand b, Operand c) {
  Exprs all = unify({a, b, c});
  Emitter &emit = all[0].emitter();
  if (all[0].lanes() > 1)
    return emit.make<vector::FMAOp>(all[0], all[1], all[2]);
  return emit.make<math::FmaOp>(all[0], all[1], all[2]);
}

Expr abs(Expr x) {
  return x.elementType().isFloat() ? x.emitter().make<math::AbsFOp>(x.value())
                                   : max(x, -x);
}

//===----------------------------------------------------------------------===//
// Memory
//===----------------------------------------------------------------------===//

Pointer Pointer::operator+(Operand offset) const {
  Emitter &emit = address.emitter();
  Value index = offset.as(emit, emit.getI64Type());
  if (isa<tile::PointerType>(address.type()))
    return {emit.make<tile::OffsetOp>(address.type(), address, index, element),
            element};
  return {emit.make<LLVM::GEPOp>(address.type(), element, address,
                                 ValueRange(index)),
          element};
}

static unsigned alignmentOr(unsigned alignment, Type element) {
  return alignment ? alignment : element.getIntOrFloatBitWidth() / 8;
}

Expr Pointer::load(Operand offset, int64_t lanes, unsigned alignment) const {
  Emitter &emit = address.emitter();
  if (isa<tile::PointerType>(address.type()))
    return Address(*this).at(offset.as(emit, emit.getI64Type())).read();
  return emit.make<LLVM::LoadOp>(withLanes(element, lanes),
                                 (*this + offset).address,
                                 alignmentOr(alignment, element));
}

void Pointer::store(Operand offset, Expr value, unsigned alignment) const {
  Emitter &emit = address.emitter();
  if (isa<tile::PointerType>(address.type()))
    return Address(*this).at(offset.as(emit, emit.getI64Type())).write(value);
  LLVM::StoreOp::create(emit, value, (*this + offset).address,
                        alignmentOr(alignment, element));
}

//===----------------------------------------------------------------------===//
// Control flow
//===----------------------------------------------------------------------===//

Exprs Emitter::wrapAll(ValueRange values) {
  return llvm::map_to_vector(values, [&](Value value) { return wrap(value); });
}

void Emitter::loop(Operand begin, Operand end, Operand step,
                   function_ref<void(Expr)> body) {
  loop(begin, end, step, {}, [&](Expr index, const Exprs &) {
    body(index);
    return Exprs();
  });
}

Exprs Emitter::loop(Operand begin, Operand end, Operand step,
                    ArrayRef<Expr> initial,
                    function_ref<Exprs(Expr, Exprs)> body) {
  if (!begin.expr() && !end.expr() && !step.expr())
    begin = begin.as(*this, getI64Type());
  Exprs bounds = unify({begin, end, step});
  // Each op is in place before its regions are filled, so that code in them can
  // see what encloses it.
  auto op = scf::ForOp::create(*this, bounds[0], bounds[1], bounds[2],
                               unwrap(initial), [](auto &&...) {});
  InsertionGuard guard(*this);
  setInsertionPointToStart(op.getBody());
  scf::YieldOp::create(*this, unwrap(body(wrap(op.getInductionVar()),
                                          wrapAll(op.getRegionIterArgs()))));
  return wrapAll(op.getResults());
}

Exprs Emitter::loopWhile(ArrayRef<Expr> initial,
                         function_ref<Expr(Exprs)> condition,
                         function_ref<Exprs(Exprs)> body) {
  SmallVector<Value> values = unwrap(initial);
  auto op = scf::WhileOp::create(*this, ValueRange(values).getTypes(), values,
                                 nullptr, nullptr);
  InsertionGuard guard(*this);
  setInsertionPointToStart(op.getBeforeBody());
  scf::ConditionOp::create(*this, condition(wrapAll(op.getBeforeArguments())),
                           op.getBeforeArguments());
  setInsertionPointToStart(op.getAfterBody());
  scf::YieldOp::create(*this, unwrap(body(wrapAll(op.getAfterArguments()))));
  return wrapAll(op.getResults());
}

void Emitter::when(Expr condition, function_ref<void()> then,
                   function_ref<void()> otherwise) {
  auto op = scf::IfOp::create(*this, condition.value(),
                              /*withElseRegion=*/static_cast<bool>(otherwise));
  InsertionGuard guard(*this);
  setInsertionPointToStart(op.thenBlock());
  then();
  if (otherwise) {
    setInsertionPointToStart(op.elseBlock());
    otherwise();
  }
}

Exprs Emitter::choose(Expr condition, function_ref<Exprs()> then,
                      function_ref<Exprs()> otherwise) {
  // The results' types are known only afterwards.
  auto draft = scf::IfOp::create(*this, TypeRange(), condition.value());
  for (auto [region, side] :
       llvm::zip(draft->getRegions(), std::array{then, otherwise}))
    buildBlock(*this, region, {}, [&](const Exprs &) {
      scf::YieldOp::create(*this, unwrap(side()));
      return Exprs();
    });
  auto op = scf::IfOp::create(*this, draft.thenYield().getOperandTypes(),
                              condition.value());
  op.getThenRegion().takeBody(draft.getThenRegion());
  op.getElseRegion().takeBody(draft.getElseRegion());
  draft.erase();
  return wrapAll(op.getResults());
}

} // namespace meshattn::kernels
