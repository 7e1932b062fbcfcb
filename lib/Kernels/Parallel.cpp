#include "Kernels/Parallel.h"

#include "Target/Cpu/Entry.h"
#include "Target/Cpu/Vectors.h"
#include "Target/Gpu/Entry.h"
#include "Target/Gpu/Warp.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"

using namespace mlir;

namespace meshattn::kernels {

constexpr int64_t kVectorLanes = 16;
constexpr int64_t kBlockThreads = 256;
/// A thread finds its run by dividing, and shares that among this many items.
constexpr int64_t kThreadItems = 4;
/// Threads stride over the grid, so more blocks than this gain nothing.
constexpr int64_t kMaxGpuBlocks = 1 << 20;

std::optional<std::pair<Expr, Expr>> Span::stretch() const {
  if (step)
    return std::nullopt;
  return std::pair(begin, end);
}

const Layout &Span::layout() const {
  static const cpu::VectorLayout kTask;
  static const gpu::ThreadLayout kThread;
  if (step)
    return kThread;
  return kTask;
}

int64_t Span::lanes() const { return step ? 1 : kVectorLanes; }

void Span::forEach(function_ref<void(Expr)> body) const {
  Emitter &emit = begin.emitter();
  emit.loop(begin, end, step ? *step : emit.i64(1), body);
}

void Span::forEachVector(function_ref<void(Expr, int64_t)> body) const {
  Span rest = *this;
  if (!step) {
    rest.begin = begin + (max(end - begin, 0) & -kVectorLanes);
    begin.emitter().loop(begin, rest.begin, kVectorLanes,
                         [&](Expr item) { body(item, kVectorLanes); });
  }
  rest.forEach([&](Expr item) { body(item, 1); });
}

void Span::copy(Expr target, Expr source, unsigned bytes, Expr present,
                std::optional<Expr> setsBits) const {
  Emitter &emit = begin.emitter();
  auto filler = [&](Type type) {
    Expr zeros = emit.constant(type, 0);
    return setsBits ? select(*setsBits, -1, zeros) : zeros;
  };
  Type word = emit.getIntegerType(8 * std::min(bytes, 4U));
  int64_t words = llvm::divideCeil(bytes, 4);
  auto at = [&](Expr address, Expr item) {
    return Pointer{address, word} + item * words;
  };
  if (step) {
    forEach([&](Expr item) {
      Exprs value = emit.choose(
          item < present,
          [&] { return Exprs{at(source, item).load(0, words, bytes)}; },
          [&] { return Exprs{filler(word).broadcast(words)}; });
      at(target, item).store(0, value[0], bytes);
    });
    return;
  }
  Expr middle = max(begin, min(present, end));
  emit.when(begin < middle, [&] {
    LLVM::MemcpyOp::create(emit, at(target, begin).address,
                           at(source, begin).address, (middle - begin) * bytes,
                           /*isVolatile=*/false);
  });
  emit.when(middle < end, [&] {
    LLVM::MemsetOp::create(emit, at(target, middle).address,
                           filler(emit.getI8Type()), (end - middle) * bytes,
                           /*isVolatile=*/false);
  });
}

/// The f32, i32 or i64 of the thread whose lane differs in this bit.
static Expr exchange(Expr value, int32_t bit) {
  Emitter &emit = value.emitter();
  if (Type i64 = value.type(); i64.isInteger(64)) {
    Expr low = exchange(value.to(emit.getI32Type()), bit);
    Expr high = exchange((value >> 32).to(emit.getI32Type()), bit);
    return (high.to(i64) << 32) | low.zeroExtend(i64);
  }
  return emit.wrap(mlir::gpu::ShuffleOp::create(emit, value.value(), bit,
                                                int32_t{gpu::kWarpSize},
                                                mlir::gpu::ShuffleMode::XOR)
                       .getShuffleResult());
}

Expr Span::reduce(Expr shares, Combiner combine) const {
  Expr total = reduceLanes(shares, combine);
  if (lane)
    for (int32_t bit = static_cast<int32_t>(team / 2); bit > 0; bit /= 2)
      total = combine(total, exchange(total, bit));
  return total;
}

void Span::forEachWhere(Expr count, function_ref<Expr(Expr)> test,
                        function_ref<void(Expr)> body) const {
  Emitter &emit = begin.emitter();
  if (!lane) {
    emit.loop(0, count, 1, [&](Expr index) {
      emit.when(test(index), [&] { body(index); });
    });
    return;
  }
  emit.loop(0, count, gpu::kWarpSize, [&](Expr first) {
    Expr own = first + *lane;
    Expr passes = test(min(own, count - 1));
    emit.loopWhile(
        gpu::ballot(passes & (own < count)),
        [](Exprs left) { return left[0] != 0; },
        [&](Exprs left) {
          Expr next = emit.make<LLVM::CountTrailingZerosOp>(
              left[0].value(), /*is_zero_poison=*/true);
          body(first + next.to(first.type()));
          return Exprs{left[0] & (left[0] - 1)};
        });
  });
}

Expr Span::sum(Expr count, Type type,
               function_ref<Expr(Expr, Expr)> add) const {
  Emitter &emit = begin.emitter();
  auto addUp = [&](Operand first, Expr last, int64_t stride, Expr initial) {
    return emit.loop(first, last, stride, initial, [&](Expr index, Exprs sum) {
      return Exprs{add(index, sum[0])};
    })[0];
  };
  Expr zero = emit.constant(type, 0);
  auto plus = [](Expr left, Expr right) { return left + right; };
  if (lane)
    return reduce(addUp(*lane, count, team, zero).to(emit.getF32Type()), plus)
        .to(type);
  if (step)
    return addUp(0, count, 1, zero);
  Expr whole = count & -kVectorLanes;
  Expr sums = addUp(0, whole, kVectorLanes, zero.broadcast(kVectorLanes));
  return addUp(whole, count, 1, reduce(sums, plus));
}

Expr Span::dot(Pointer left, Pointer right, Expr count) const {
  Type f32 = count.emitter().getF32Type();
  return sum(count, f32, [&](Expr index, Expr sums) {
    Expr factor = left.load(index, sums.lanes()).to(f32);
    return fma(factor, right.load(index, sums.lanes()).to(f32), sums);
  });
}

Expr Span::alignedDot(Pointer left, Pointer right, Expr count) const {
  if (!lane)
    return dot(left, right, count);
  constexpr unsigned kBytes = 16;
  Emitter &emit = count.emitter();
  int64_t width = kBytes * 8 / left.element.getIntOrFloatBitWidth();
  auto inChunks = [&] {
    Type f32 = emit.getF32Type();
    auto add = [&](Expr index, const Exprs &sums) {
      Expr factor = left.load(index, width, kBytes).to(f32);
      return Exprs{
          fma(factor, right.load(index, width, kBytes).to(f32), sums[0])};
    };
    Exprs sums = emit.loop(*lane * width, count, team * width,
                           emit.f32(0).broadcast(width), add);
    return Exprs{reduce(sums[0], std::plus<Expr>())};
  };
  return emit.choose((count & (width - 1)) == 0, inChunks,
                     [&] { return Exprs{dot(left, right, count)}; })[0];
}

void Span::once(function_ref<void()> body) const {
  if (lane)
    begin.emitter().when(*lane == 0, body);
  else
    body();
}

void Span::withTable(Expr count, Table compute,
                     function_ref<void(Table)> use) const {
  if (step) {
    use(compute);
    return;
  }
  Emitter &emit = begin.emitter();
  Type address = LLVM::LLVMPointerType::get(emit.getContext());
  Type f32 = emit.getF32Type();
  Expr stack = emit.make<LLVM::StackSaveOp>(address);
  Pointer table{emit.make<LLVM::AllocaOp>(address, f32, count.value()), f32};
  emit.loop(0, count, 1,
            [&](Expr index) { table.store(index, compute(index)); });
  use([&](Expr index) { return table.load(index); });
  LLVM::StackRestoreOp::create(emit, stack.value());
}

/// Splits `index` into its digits in the mixed radix `extents`, major first.
static Exprs digitsOf(Expr index, ArrayRef<Expr> extents) {
  Exprs digits(extents.size());
  for (size_t i = extents.size() - 1; i > 0; --i) {
    Expr rest = index / extents[i];
    digits[i] = index - rest * extents[i];
    index = rest;
  }
  digits[0] = index;
  return digits;
}

static Expr productOf(ArrayRef<Expr> factors) {
  Expr product = factors.front();
  for (Expr factor : factors.drop_front())
    product = product * factor;
  return product;
}

Resources ParallelKernel::resources(const Target &target) const {
  return target.isGpu() ? Resources{kBlockThreads} : Resources{};
}

int64_t ParallelKernel::itemsPerBlock(const Target &target) const {
  if (!target.isGpu())
    return llvm::divideCeilSigned(kTaskBytes, itemBytes);
  return kBlockThreads * itemsPerThread() / teamSize();
}

int64_t ParallelKernel::teamSize() const {
  if (owner == Owner::Warp)
    return gpu::kWarpSize;
  return owner == Owner::Quad ? 4 : 1;
}

int64_t ParallelKernel::itemsPerThread() const {
  return owner == Owner::Thread ? kThreadItems : 1;
}

int64_t ParallelKernel::blockCount(const Target &target,
                                   IntegerLookup integer) const {
  int64_t items = target.isGpu() || grain().empty()
                      ? itemsPerBlock(target)
                      : std::max<int64_t>(integer(grain()), 1);
  int64_t blocks = llvm::divideCeilSigned(itemCount(integer), items);
  return target.isGpu() ? std::min(blocks, kMaxGpuBlocks) : blocks;
}

void ParallelKernel::emitTask(Emitter &emit, const Arguments &arguments,
                              Expr task, Expr items) const {
  Exprs sizes = extents(arguments);
  Expr total = productOf(sizes);
  std::optional<Expr> tasks = chosenBlocks(arguments);
  emit.loop(task * items, total, tasks ? *tasks * items : total, [&](Expr at) {
    // The state is the digits of the next item, and then how many are left.
    Exprs initial = digitsOf(at, sizes);
    initial.push_back(min(total - at, items));
    emit.loopWhile(
        initial, [](Exprs state) { return state.back() > 0; },
        [&](Exprs state) {
          Expr left = state.pop_back_val();
          Expr begin = state.pop_back_val();
          Expr end = min(begin + left, sizes.back());
          emitRun(emit, arguments, state, Span(begin, end));
          Expr carry = emit.boolean(true);
          for (size_t i = state.size(); i-- > 0;) {
            Expr digit = state[i] + carry.to(emit.getI64Type());
            carry = digit == sizes[i];
            state[i] = select(carry, 0, digit);
          }
          state.append({emit.i64(0), left - (end - begin)});
          return state;
        });
  });
}

void ParallelKernel::emitThread(Emitter &emit, const Arguments &arguments,
                                Expr thread, Expr threads) const {
  // A run is cut into parts, each for a warp, or for fewer lanes if it is
  // short.
  int64_t partItems = gpu::kWarpSize * itemsPerThread();
  Exprs sizes = extents(arguments);
  Expr length = sizes.pop_back_val();
  Expr lanes = min(length, gpu::kWarpSize);
  sizes.append({ceilDiv(length, partItems), lanes});
  emit.loop(thread, productOf(sizes), threads, [&](Expr at) {
    Exprs digits = digitsOf(at, sizes);
    Expr lane = digits.pop_back_val();
    Expr first = digits.pop_back_val() * partItems;
    emitRun(emit, arguments, digits,
            Span(first + lane, min(first + partItems, length), lanes));
  });
}

void ParallelKernel::emitTeam(Emitter &emit, const Arguments &arguments,
                              Expr thread, Expr threads) const {
  int64_t team = teamSize(), laneBits = llvm::Log2_64(team);
  Exprs sizes = extents(arguments);
  Expr total = productOf(sizes), lane = thread & (team - 1);
  // Whole warps shuffle, so teams past the end repeat the last item.
  Expr place = (thread & (gpu::kWarpSize - 1)) >> laneBits;
  emit.loop((thread >> laneBits) - place, total, threads >> laneBits,
            [&](Expr first) {
              Exprs digits = digitsOf(min(first + place, total - 1), sizes);
              Expr item = digits.pop_back_val();
              emitRun(emit, arguments, digits,
                      Span(item, item + 1, emit.i64(1), lane, team));
            });
}

OwningOpRef<ModuleOp> ParallelKernel::generate(MLIRContext *context,
                                               const Target &target) const {
  if (!target.isGpu())
    return cpu::buildKernel(
        context, *this, [&](Emitter &emit, const Entry &entry) {
          emitTask(emit, entry.arguments, entry.block,
                   grain().empty() ? emit.i64(itemsPerBlock(target))
                                   : max(entry.arguments[grain()], 1));
        });
  return gpu::buildKernel(context, *this, resources(target),
                          [&](Emitter &emit, const Entry &entry) {
                            Type i64 = emit.getI64Type();
                            Expr first = entry.block.to(i64) * kBlockThreads;
                            Expr thread = first + entry.thread.to(i64);
                            Expr threads = entry.blocks.to(i64) * kBlockThreads;
                            if (teamSize() > 1)
                              emitTeam(emit, entry.arguments, thread, threads);
                            else
                              emitThread(emit, entry.arguments, thread,
                                         threads);
                          });
}

} // namespace meshattn::kernels
