#include "Target/Cpu/Panels.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::cpu {

Panels Panels::slab(int64_t width, Region matrix) const {
  Panels own = *this;
  own.block.vectors = llvm::divideCeilSigned(width, block.lanes);
  own.pitch = matrix.stride;
  return own;
}

Panels Panels::holding(Expr rows) const {
  Panels own = *this;
  // Narrower vectors leave too few lanes idle to be worth the code.
  if (block.rows() > kRunLength)
    own.isHalfEmpty = rows <= block.rows() / 2;
  return own;
}

Fragment
Panels::byHalves(function_ref<Fragment(const Panels &)> product) const {
  Panels whole = *this;
  whole.isHalfEmpty = {};
  Panels half = whole;
  half.block.vectors /= 2;
  Fragment like;
  auto ofWhole = [&] { return (like = product(whole)).values(); };
  auto ofHalf = [&] {
    Exprs sums = product(half).values();
    sums.append(sums.size(), filled(1, 1, 0).at(0));
    return sums;
  };
  Exprs sums = emit.choose(!isHalfEmpty, ofWhole, ofHalf);
  return like.with(sums);
}

Fragment Panels::filled(unsigned vectors, unsigned columns,
                        double value) const {
  return Fragment::filled(vectors, columns,
                          emit.f32(value).broadcast(block.lanes));
}

Fragment Panels::load(Pointer panel, unsigned vectors, unsigned columns) const {
  return {vectors, columns, [&](unsigned row, unsigned column) {
            return panel.load(column * pitch + row * block.lanes, block.lanes,
                              block.lanes * sizeof(float));
          }};
}

void Panels::store(Pointer panel, const Fragment &tile) const {
  for (unsigned column = 0; column < tile.columns(); ++column)
    for (unsigned row = 0; row < tile.rows(); ++row)
      panel.store(column * pitch + row * block.lanes, tile.at(row, column),
                  block.lanes * sizeof(float));
}

void Panels::add(Pointer panel, const Fragment &tile) const {
  store(panel, load(panel, tile.rows(), tile.columns()) + tile);
}

Pointer Panels::operand(Pointer words) const {
  return block.isPaired() ? words.as(emit.getI16Type()) : words;
}

Fragment Panels::pack(ArrayRef<Fragment> steps) const {
  return {steps.front().rows(), 1, [&](unsigned row, unsigned) {
            return block.packAcross(llvm::map_to_vector(
                steps, [&](const Fragment &step) { return step.at(row); }));
          }};
}

/// In a paired block, a bf16 comes as an i16.
Expr Panels::loadSome(Pointer row, Expr first, int64_t count) const {
  return (row.element.isBF16() ? operand(row) : row).load(first, count);
}

void Panels::copyAcross(Pointer to, ArrayRef<Pointer> steps,
                        int64_t size) const {
  inPieces(0, size, 4 * block.lanes, [&](Expr first, int64_t width) {
    for (int64_t done = 0; done < width; done += block.lanes) {
      int64_t count = std::min(width - done, block.lanes);
      auto load = [&](Pointer row) {
        return loadSome(row, first + done, count);
      };
      to.store(first + done,
               block.packAcross(llvm::map_to_vector(steps, load)));
    }
  });
}

void Panels::pairRows(Pointer scratch, const OperandRows &rows, Expr begin,
                      Expr end, int64_t size) const {
  if (!block.isPaired())
    return;
  emit.loop(begin, end, block.wordSteps, [&](Expr row) {
    auto along = [&](Expr own) { return operand(rows.along.at(scratch, own)); };
    copyAcross(rows.across.at(scratch, block.wordOf(row)),
               {along(row), along(row + 1)}, size);
  });
}

void Panels::inPieces(int64_t begin, int64_t end, int64_t width,
                      function_ref<void(Expr, int64_t)> body) const {
  int64_t whole = end - (end - begin) % width;
  if (begin < whole)
    emit.loop(begin, whole, width, [&](Expr first) { body(first, width); });
  if (whole < end)
    body(emit.i64(whole), end - whole);
}

void Panels::convertRow(Pointer to, Pointer from, int64_t size) const {
  inPieces(0, size, 4 * block.lanes, [&](Expr first, int64_t width) {
    to.store(first, from.load(first, width).to(to.element));
  });
}

void Panels::packRow(Pointer to, Pointer from, Expr step, int64_t size) const {
  // A processor may have no way to move a narrow float but as an integer.
  Type bits = emit.getIntegerType(from.element.getIntOrFloatBitWidth());
  emit.loop(0, size, 1, [&](Expr i) {
    to.as(bits).store(i, from.as(bits).load(i * step));
  });
}

void Panels::copyRow(Pointer to, Pointer from, int64_t size) const {
  int64_t perWord = sizeof(float) / to.bytes();
  if (int64_t rest = size % (block.lanes * perWord))
    store(to.as(emit.getF32Type()) + (size - rest) / perWord, filled(1, 1, 0));
  if (perWord == 1)
    return convertRow(to, from, size);
  inPieces(0, size, 4 * block.lanes, [&](Expr first, int64_t width) {
    to.store(first, block.toOperand(loadSome(from, first, width)));
  });
}

void Panels::copyRowIf(Expr condition, Pointer to, Pointer from,
                       int64_t size) const {
  int64_t words = llvm::divideCeil(size * to.bytes(), sizeof(float));
  emit.when(
      condition, [&] { copyRow(to, from, size); },
      [&] { clearRow(to.as(emit.getF32Type()), words); });
}

void Panels::prefetchRow(Pointer from, int64_t size, bool toFirst) const {
  int64_t step = kLineBits / from.element.getIntOrFloatBitWidth();
  // Rows that are not whole lines start anywhere in one.
  int64_t end = size % step && size > 1 ? size + step - 1 : size;
  for (int64_t first = 0; first < end; first += step)
    LLVM::Prefetch::create(
        emit, (from + std::min(first, size - 1)).address.value(), /*rw=*/0,
        /*hint=*/toFirst ? 3 : 2, /*cache=*/1);
}

void Panels::clearRow(Pointer to, int64_t size) const {
  inPieces(0, size, 4 * block.lanes, [&](Expr first, int64_t width) {
    store(to + first, filled(llvm::divideCeilSigned(width, block.lanes), 1, 0));
  });
}

void Panels::read(Pointer panel, int64_t size,
                  function_ref<void(Expr, Pointer)> fill) const {
  emit.loop(0, block.lanes, 1,
            [&](Expr lane) { fill(lane, staging + lane * stagingStride); });
  emit.loop(0, size, block.lanes, [&](Expr first) {
    Fragment rows(1, block.lanes, [&](unsigned, unsigned lane) {
      return load(staging + first + lane * stagingStride, 1).at(0);
    });
    store(panel + first * pitch, rows.with(transpose(rows.values())));
  });
}

void Panels::write(Pointer panel, int64_t size,
                   function_ref<Fragment(const Fragment &)> transform,
                   function_ref<void(Expr, Pointer)> drain) const {
  emit.loop(0, size, block.lanes, [&](Expr first) {
    Fragment square = transform(load(panel + first * pitch, 1, block.lanes));
    for (auto [lane, values] : llvm::enumerate(transpose(square.values())))
      staging.store(first + lane * stagingStride, values);
  });
  emit.loop(0, block.lanes, 1,
            [&](Expr lane) { drain(lane, staging + lane * stagingStride); });
}

Fragment Panels::addWords(Fragment sums, Pointer panel, const Factor &right,
                          Expr first, int64_t words) const {
  panel = panel + first * pitch;
  Pointer elements = right.first + first * right.stepStride;
  for (int64_t word = 0; word < words; ++word) {
    Fragment rows = load(panel + word * pitch, block.vectors);
    Exprs next = sums.values();
    // A column at a time, so that only one broadcast is live.
    for (unsigned column = 0; column < sums.columns(); ++column) {
      Expr element =
          elements.load(word * right.stepStride + column * right.columnStride)
              .broadcast(block.lanes);
      for (unsigned row = 0; row < sums.rows(); ++row)
        next[row * sums.columns() + column] =
            block.multiplyAdd(rows.at(row), element, sums.at(row, column));
    }
    sums = sums.with(next);
  }
  return sums;
}

Fragment Panels::dot(Pointer panel, const Factor &right, unsigned columns,
                     Expr begin, Expr end,
                     function_ref<void(Expr)> meanwhile) const {
  if (isHalfEmpty.value())
    return byHalves([&](const Panels &own) {
      return own.dot(panel, right, columns, begin, end, meanwhile);
    });
  Fragment sums = filled(block.vectors, columns, 0);
  auto turn = [&](Expr word, const Exprs &known) {
    if (meanwhile)
      meanwhile(word);
    return addWords(sums.with(known), panel, right, word, kUnroll).values();
  };
  Expr first = block.wordOf(begin);
  return sums.with(
      emit.loop(first, block.wordOf(end), kUnroll, sums.values(), turn));
}

Fragment Panels::dot(Pointer panel, const Factor &right, unsigned columns,
                     int64_t steps, function_ref<void(Expr)> meanwhile) const {
  int64_t words = block.words(steps), rest = words % kUnroll;
  Expr whole = emit.i64((words - rest) * block.wordSteps);
  return addWords(dot(panel, right, columns, emit.i64(0), whole, meanwhile),
                  panel, right, block.wordOf(whole), rest);
}

Fragment Panels::dotOverHead(Pointer panel, const Factor &right,
                             unsigned columns, int64_t size, Type type,
                             function_ref<void(Expr)> meanwhile) const {
  if (isHalfEmpty.value())
    return byHalves([&](const Panels &own) {
      return own.dotOverHead(panel, right, columns, size, type, meanwhile);
    });
  int64_t chain = longestChain(type, size), whole = size - size % chain;
  if (chain == size)
    return dot(panel, right, columns, size, meanwhile);
  Factor rest = right;
  rest.first = right.first + whole * right.stepStride;
  return fold(emit.i64(0), emit.i64(whole), chain,
              dot(panel + whole * pitch, rest, columns, size - whole),
              [&](Expr first, const Fragment &sums) {
                return sums + dot(panel, right, columns, first, first + chain,
                                  meanwhile);
              });
}

void Panels::forEachBlock(int64_t size,
                          function_ref<void(Expr, int64_t)> body) const {
  // Fewer than four columns cannot hide an FMA's latency, so a short last block
  // shares with the one before.
  int64_t columns = block.columns, rest = size % columns;
  int64_t shared = size > columns && rest > 0 && rest < 4 ? rest + columns : 0;
  inPieces(0, size - shared, columns, body);
  if (shared)
    inPieces(size - shared, size, (shared + 1) / 2, body);
}

} // namespace meshattn::kernels::cpu
