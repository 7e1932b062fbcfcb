// Turning a statement into an action. Each opcode has a rule: a function that
// takes the modifiers and operands it understands from a `Decoder` and returns
// a closure. Whatever a rule leaves untaken makes the instruction unknown, so
// nothing is ignored by accident. To add an instruction, add a rule.

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_DECODER_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_DECODER_H

#include "emulator/ptx/Syntax.h"
#include "emulator/ptx/Warp.h"

#include <initializer_list>
#include <type_traits>
#include <utility>

namespace meshattn::emulator {

class RegisterAllocator;

struct Address {
  Reg base;
  uint64_t offset;
  uint64_t at(Warp &warp, unsigned lane) const {
    uint64_t sum = warp.get(base, lane) + offset;
    return base.wide ? sum : static_cast<uint32_t>(sum);
  }
};

/// A predicate operand, perhaps written `!p`.
struct Condition {
  Reg reg;
  bool negated;
  LaneMask ballot(Warp &warp) const {
    return negated ? ~warp.ballot(reg) : warp.ballot(reg);
  }
};

class Decoder {
public:
  Decoder(const Statement &statement, Kernel &kernel,
          RegisterAllocator &registers);
  Instruction decode();
  /// After `decode`.
  RegisterUse takeRegisterUse() { return std::move(use); }

  /// The opcode without its modifiers.
  std::string_view name() const { return stem; }
  /// Takes `modifier` if the opcode has it.
  bool accept(std::string_view modifier);
  void require(std::string_view modifier);
  /// Takes and returns the first of `choices` that the opcode has, or "".
  std::string_view choose(std::initializer_list<std::string_view> choices);
  /// Takes every modifier that starts with one of `prefixes`.
  void ignore(std::initializer_list<std::string_view> prefixes);
  /// Takes the first type modifier that is left.
  Type type();
  bool hasFloatType() const;
  /// The instruction needs `.target sm_ARCH` or later, or just `sm_ARCHa`.
  void requireTarget(unsigned arch, bool isSpecific = false) const;
  /// The instruction needs directives that fix a thread's register count.
  void requireRegisterLimit();

  size_t operandCount() const { return statement.operands.size(); }
  size_t termCount(size_t index) { return operand(index).terms.size(); }
  /// Loads, stores and conversions may use registers wider than their type.
  void allowWiderRegisters() { exactWidths = false; }
  Reg source(size_t index, Type type) { return sources(index, type, 1)[0]; }
  Reg target(size_t index, Type type) { return targets(index, type, 1)[0]; }
  std::vector<Reg> sources(size_t index, Type type, size_t count);
  std::vector<Reg> targets(size_t index, Type type, size_t count);
  /// The operand `d` or `d|p`. An absent `p` is a row that nothing reads.
  std::pair<Reg, Reg> targetAndPredicate(size_t index, Type type);
  bool isPredicate(size_t index);
  bool isSink(size_t index) { return terms(index, 1)[0].name == "_"; }
  Condition condition(size_t index);
  Address address(size_t index);
  /// The operand `[a, {x, y}]`, with `count` coordinates.
  std::pair<Address, std::vector<Reg>> indexedAddress(size_t index,
                                                      size_t count);
  uint64_t immediate(size_t index);
  /// The instruction at a label, or those of a `.branchtargets` table.
  std::vector<uint32_t> labels(size_t index);
  Reg constant(uint64_t value, bool wide = false);
  /// A 32-bit row of the instruction's own.
  Reg scratch();

  /// Makes the instruction wait for the lanes that `members` names.
  void converge(Reg members) { instruction.members = members; }
  void convergeWholeWarp() { converge(constant(kAllLanes)); }
  /// The same, for an instruction that must be `.sync.aligned`.
  void convergeAligned();
  /// Marks a wgmma, which holds its targets and `sources` until a wait.
  void holdInFlight(std::span<const Reg> sources);

  [[noreturn]] void unknown() const;
  [[noreturn]] void error(const std::string &message) const;

private:
  const Operand &operand(size_t index);
  const std::vector<Term> &terms(size_t index, size_t count);
  Symbol &symbol(const Term &term);
  Address addressOf(const Term &term);
  Reg read(const Term &term, Type type);
  Reg write(const Term &term, Type type);
  Reg checkedRegister(const Term &term, Type type);

  const Statement &statement;
  Kernel &kernel;
  RegisterAllocator &registers;
  Instruction instruction;
  RegisterUse use;
  std::string_view stem;
  std::vector<std::string_view> modifiers;
  size_t operandsUsed = 0;
  bool exactWidths = true;
};

using Rule = Action (*)(Decoder &);
using Rules = std::unordered_map<std::string_view, Rule>;

/// Rules for opcodes with a float type; they go before the others.
void addFloatRules(Rules &rules);
void addIntegerRules(Rules &rules);
void addConversionRules(Rules &rules);
void addMemoryRules(Rules &rules);
void addControlRules(Rules &rules);
void addMatrixRules(Rules &rules);
void addMbarrierRules(Rules &rules);
void addClusterRules(Rules &rules);
/// `barrier.cluster`.
Action meetCluster(Decoder &d);
void addWarpgroupRules(Rules &rules);

/// The forms of `cp` with `.async.bulk` and with `.async.mbarrier`.
Action copyBulk(Decoder &decoder);
Action arriveAfterCopies(Decoder &decoder);

inline void requireWholeWarp(LaneMask lanes) {
  if (lanes != kAllLanes)
    fail(CUDA_ERROR_ILLEGAL_INSTRUCTION,
         "all 32 lanes must take part, but only ", hex(lanes), " do");
}

/// How a register row holds a `T`.
template <typename T>
using WordOf = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <typename T>
T fromWord(WordOf<T> word) {
  if constexpr (std::is_same_v<T, bool>)
    return word & 1;
  else if constexpr (std::is_integral_v<T>)
    return static_cast<T>(word);
  else
    return std::bit_cast<T>(word);
}

template <typename T>
WordOf<T> toWord(T value) {
  if constexpr (std::is_integral_v<T>)
    return static_cast<WordOf<T>>(value);
  else
    return std::bit_cast<WordOf<T>>(value);
}

template <typename T>
constexpr Type typeOf() {
  if constexpr (std::is_same_v<T, bool>)
    return kPred;
  return {std::is_floating_point_v<T> ? Type::Float : Type::Bits,
          8 * sizeof(T)};
}

/// `target = function(sources...)` in each lane. The loop runs over all 32 so
/// that it vectorises; `function` must be harmless on any values.
template <typename Result, typename... Arguments, typename Function>
Action mapLanes(Reg target, std::array<Reg, sizeof...(Arguments)> sources,
                Function function) {
  return [=](Warp &warp, LaneMask lanes) {
    Lanes<WordOf<Result>> results;
    [&]<size_t... I>(std::index_sequence<I...>) {
      std::tuple rows{warp.row<WordOf<Arguments>>(sources[I])...};
      Function local = function;
      for (unsigned lane = 0; lane < kLanes; ++lane)
        results[lane] = toWord(static_cast<Result>(
            local(fromWord<Arguments>(std::get<I>(rows)[lane])...)));
    }(std::index_sequence_for<Arguments...>());
    warp.setRow(target, results, lanes);
  };
}

/// `mapLanes` over an instruction's operands, in the order written.
template <typename Result, typename... Arguments, typename Function>
Action lanewise(Decoder &decoder, Function function) {
  size_t index = 0;
  return mapLanes<Result, Arguments...>(
      decoder.target(0, typeOf<Result>()),
      {decoder.source(++index, typeOf<Arguments>())...}, function);
}

/// Takes the operation of an atomic or a reduction, such as `max`.
Combine decodeCombine(Decoder &decoder, Type type);

/// Outcomes of a comparison; a comparison operator is a set of them.
enum Order : uint8_t { Less = 1, Equal = 2, Greater = 4, Unordered = 8 };

template <typename T>
uint32_t orderOf(T a, T b) {
  uint32_t order = (a < b) * Less | (a == b) * Equal | (a > b) * Greater;
  return order ? order : Unordered;
}

/// Takes a comparison operator, such as `le`, and returns its `Order`s.
uint32_t decodeComparison(Decoder &decoder);

/// Completes `setp` or `set`. `compare(p)` makes the action that leaves the
/// plain comparison in `p`; `resultType` is absent for `setp`.
Action finishComparison(Decoder &decoder, std::optional<Type> resultType,
                        const std::function<Action(Reg)> &compare);

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_DECODER_H
