#include "Kernels/Loops/Streams.h"

#include "Kernels/UserFunction.h"

using namespace mlir;

namespace meshattn::kernels {

Expr identityOf(Emitter &emit, tile::Combiner combiner, Type type) {
  bool isMax = combiner == tile::Combiner::Max;
  int64_t usual = combiner == tile::Combiner::Product ? 1 : 0;
  if (type.isFloat())
    return emit.f32(isMax ? -kInfinity : usual);
  unsigned bits = type.isInteger(64) ? 64 : 32;
  // With no terms it is the result, so it must fit the target.
  int64_t least = llvm::minIntN(type.isInteger(8) ? 8 : bits);
  return emit.constant(emit.getIntegerType(bits), isMax ? least : usual);
}

static bool isOneOf(StringRef letters, const Stream &stream) {
  return letters.contains(static_cast<char>(stream.access));
}

static std::string startOf(const Stream &stream) {
  return stream.name + (stream.access == Access::Parameter ? "" : "_offset");
}

void Streams::addInputs(StringRef access, TypeRange types,
                        const Stream &target) {
  for (auto [letter, element] : llvm::zip(access, types)) {
    Stream own{"in" + std::to_string(inputs++), static_cast<Access>(letter),
               element, letter == 'p' ? 0 : loops};
    streams.push_back(own.access == Access::Target ? target : own);
  }
}

LogicalResult Streams::verifyInputs(Operation *op, StringRef access,
                                    TypeRange types, Type target) {
  if (access.size() != types.size())
    return op->emitOpError() << "needs a letter of 'access' for each argument";
  for (auto [letter, type] : llvm::zip(access, types)) {
    if (letter == 't' && type != target)
      return op->emitOpError()
             << "can read its target only in a map, and as its 'type'";
    if (StringRef("iop").contains(letter) && !type.isInteger(64))
      return op->emitOpError() << "has a counter or a parameter that is no i64";
  }
  return success();
}

LogicalResult Streams::verifyParameters(Operation *op, bool isSplit) const {
  // A GPU passes 4 KiB to a kernel.
  constexpr size_t kMostParameters = 512;
  if (parameters(isSplit).size() <= kMostParameters)
    return success();
  return op->emitOpError() << "reads " << inputs << " values in " << loops
                           << " loops, which takes more than the limit of "
                           << kMostParameters << " parameters";
}

Signature Streams::parameters(bool isSplit) const {
  using enum Parameter::Kind;
  Signature all({}, {}, {});
  for (unsigned loop = 0; loop < loops; ++loop)
    all.add(Integer, {sizeName(loop)});
  for (auto [number, stream] : llvm::enumerate(streams)) {
    if (number < inputs && stream.name == streams.back().name)
      continue;
    if (isOneOf("cbs", stream))
      all.add(number < inputs ? Input : Output, {stream.name});
    all.add(Integer, {startOf(stream)});
    for (unsigned loop = 0; loop < stream.loops; ++loop)
      all.add(Integer, {strideName(stream.name, loop)});
  }
  return all.add(Integer, {"grain", onlyIf(isSplit, "shortfall")});
}

GridAttr Streams::work(MLIRContext *context) const {
  int64_t typicalBytes = loops == kept ? 16 : 1024;
  return GridAttr::get(context, typicalBytes,
                       vectorLoop < kept ? Item::Single : Item::Long,
                       /*grain=*/true, /*blocks=*/false);
}

Extents Streams::extents() const {
  int64_t itemTurns = vectorLoop < kept ? width : 1;
  return [itemTurns, count = kept](const Arguments &arguments) {
    Exprs sizes;
    for (unsigned loop = 0; loop < count; ++loop)
      sizes.push_back(arguments[sizeName(loop)]);
    sizes.back() = sizes.back() >> llvm::Log2_64(itemTurns);
    return sizes;
  };
}

Turn Streams::start(const Arguments &arguments, ArrayRef<Expr> point) const {
  Turn turn{&arguments};
  for (const Stream &stream : streams)
    turn.places.push_back(arguments[startOf(stream)]);
  for (auto [loop, turns] : llvm::enumerate(point.drop_back()))
    turn = advance(turn, loop, turns);
  return turn;
}

Turn Streams::advance(Turn turn, unsigned loop, Expr turns) const {
  for (auto [place, stream] : llvm::zip_equal(turn.places, streams))
    if (loop < stream.loops)
      place = place + turn[strideName(stream.name, loop)] * turns;
  turn.part = loop == 0 ? turns : turn.part;
  return turn;
}

Address Streams::address(const Turn &turn, size_t number, Expr turns) const {
  const Stream &stream = streams[number];
  Address first = turn.arguments->buffer(stream.name, stream.stored()) +
                  turn.places[number];
  if (!turns.value())
    return first;
  return first.at(turns, stream.access == Access::Strided
                             ? turn[strideName(stream.name, vectorLoop)]
                             : Expr());
}

Exprs Streams::enter(const Turn &turn) const {
  Exprs fixed(ArrayRef(turn.places).take_front(inputs));
  for (auto [number, value] : llvm::enumerate(fixed))
    if (streams[number].access == Access::Broadcast)
      value = address(turn, number).read();
  return fixed;
}

Exprs Streams::read(const Turn &turn, Exprs fixed, Expr turns) const {
  for (size_t number : llvm::seq(inputs))
    if (isOneOf("cs", streams[number]))
      fixed[number] = address(turn, number, turns).read();
  return fixed;
}

Expr Streams::apply(Region &function, Exprs values, Expr turns, Expr totals,
                    tile::Combiner combiner) const {
  values.append({turns, totals.value() ? totals : turns.emitter().f32(0)});
  return mapAll(values, [&](Exprs own) {
    Expr total = own.pop_back_val(), index = own.pop_back_val();
    for (auto [value, stream] :
         llvm::zip(own, ArrayRef(streams).take_front(inputs)))
      value = stream.access == Access::Counter ? value + index.to(value.type())
                                               : stream.decode(value);
    Expr term = inlineFunction(total.emitter(), function, own)[0];
    return Exprs{totals.value()
                     ? combine(combiner, total, term.to(total.type()))
                     : term};
  })[0];
}

void Streams::store(const Turn &turn, size_t number, Expr turns,
                    Expr results) const {
  address(turn, number, turns)
      .write(map(std::bind_front(&Stream::encode, streams[number]), results));
}

} // namespace meshattn::kernels
