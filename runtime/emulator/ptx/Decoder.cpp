#include "emulator/ptx/Decoder.h"

#include <map>

namespace meshattn::emulator {

namespace {

using SpecialValue = std::function<uint32_t(const ThreadPosition &)>;

SpecialValue findSpecialRegister(std::string_view name) {
  static const auto kSpecials = [] {
    using Position = const ThreadPosition &;
    std::map<std::string, SpecialValue, std::less<>> specials;
    for (auto [stem, field] : {std::pair{"%tid.", &ThreadPosition::thread},
                               {"%ntid.", &ThreadPosition::blockSize},
                               {"%ctaid.", &ThreadPosition::block},
                               {"%nctaid.", &ThreadPosition::gridSize}})
      for (unsigned axis = 0; axis < 3; ++axis)
        specials[concat(stem, "xyz"[axis])] =
            [member = field, axis](Position at) { return (at.*member)[axis]; };
    auto bit = [](Position at) { return 1U << at.linear % kLanes; };
    specials["%laneid"] = [](Position at) { return at.linear % kLanes; };
    specials["%warpid"] = [](Position at) { return at.linear / kLanes; };
    specials["%lanemask_eq"] = bit;
    specials["%lanemask_lt"] = [=](Position at) { return bit(at) - 1; };
    specials["%lanemask_le"] = [=](Position at) { return 2 * bit(at) - 1; };
    specials["%lanemask_ge"] = [=](Position at) { return -bit(at); };
    specials["%lanemask_gt"] = [=](Position at) { return -2 * bit(at); };
    specials["%cluster_ctarank"] = [](Position at) { return at.rank; };
    specials["%cluster_nctarank"] = [](Position at) {
      return at.clusterBlocks;
    };
    specials["%dynamic_smem_size"] = [](Position at) {
      return at.dynamicSharedBytes;
    };
    return specials;
  }();
  auto found = kSpecials.find(name);
  return found == kSpecials.end() ? nullptr : found->second;
}

Rule findRule(std::string_view name, bool hasFloatType) {
  static const auto kRules = [] {
    Rules floats, others;
    addFloatRules(floats);
    for (auto add :
         {addIntegerRules, addConversionRules, addMemoryRules, addControlRules,
          addClusterRules, addMatrixRules, addMbarrierRules, addWarpgroupRules})
      add(others);
    return std::pair(floats, others);
  }();
  const auto &[floats, others] = kRules;
  const Rules &rules = hasFloatType && floats.contains(name) ? floats : others;
  auto found = rules.find(name);
  return found == rules.end() ? nullptr : found->second;
}

/// Gives the shared variables that `statements` use their addresses.
void layOutSharedMemory(Kernel &kernel, std::span<const Statement> statements) {
  std::vector<Symbol *> used;
  for (const Statement &statement : statements)
    for (const Operand &operand : statement.operands)
      for (const Term &term : operand.terms)
        if (Symbol *symbol = statement.scope->find(term.name);
            symbol &&
            (symbol->kind == Symbol::Shared ||
             symbol->kind == Symbol::DynamicShared) &&
            std::ranges::find(used, symbol) == used.end())
          used.push_back(symbol);
  for (Symbol::Kind kind : {Symbol::Shared, Symbol::DynamicShared})
    for (Symbol *symbol : used)
      if (symbol->kind == kind)
        symbol->value =
            append(kernel.staticSharedBytes, symbol->size, symbol->alignment);
}

} // namespace

/// Hands out rows in order of first use, which keeps a loop's rows together.
class RegisterAllocator {
public:
  explicit RegisterAllocator(Kernel &kernel) : kernel(kernel) {}

  Reg fresh(bool wide) {
    return {append(kernel.registerBytes, kLanes * (wide ? 8 : 4), 1), wide};
  }

  Reg named(const Symbol &symbol) {
    auto [entry, isNew] = symbols.try_emplace(&symbol);
    if (isNew)
      entry->second = fresh(symbol.type.bits == 64);
    return entry->second;
  }

  Reg constant(uint64_t value, bool wide) {
    auto [entry, isNew] = constants.try_emplace({value, wide});
    if (isNew)
      kernel.constants.push_back({entry->second = fresh(wide), value});
    return entry->second;
  }

  Reg special(SpecialValue value) {
    kernel.specials.push_back({fresh(false), std::move(value)});
    return kernel.specials.back().reg;
  }

private:
  Kernel &kernel;
  std::unordered_map<const Symbol *, Reg> symbols;
  std::map<std::pair<uint64_t, bool>, Reg> constants;
};

Decoder::Decoder(const Statement &statement, Kernel &kernel,
                 RegisterAllocator &registers)
    : statement(statement), kernel(kernel), registers(registers) {
  std::string_view rest = statement.opcode;
  stem = rest.substr(0, rest.find('.'));
  for (rest.remove_prefix(stem.size()); !rest.empty();) {
    modifiers.push_back(rest.substr(1, rest.find('.', 1) - 1));
    rest.remove_prefix(modifiers.back().size() + 1);
  }
}

Instruction Decoder::decode() {
  if (statement.guard) {
    instruction.guard = checkedRegister(*statement.guard, kPred);
    instruction.guardNegated = statement.guard->negated;
  }
  Rule rule = findRule(stem, hasFloatType());
  if (rule)
    instruction.action = rule(*this);
  if (!instruction.action || !modifiers.empty())
    unknown();
  if (operandsUsed != operandCount())
    error("has too many operands");
  if (stem == "mov" && termCount(0) == 1 && termCount(1) == 1 &&
      !use.writes.empty())
    use.role = RegisterUse::Move;
  return std::move(instruction);
}

void Decoder::requireTarget(unsigned arch, bool isSpecific) const {
  if (isSpecific ? kernel.target != arch || !kernel.isTargetSpecific
                 : kernel.target < arch)
    error(concat("needs .target sm_", arch, isSpecific ? "a" : " or later"));
}

void Decoder::requireRegisterLimit() {
  std::optional<Dim3> block =
      kernel.requiredThreads ? kernel.requiredThreads : kernel.maxThreads;
  uint64_t threads = block ? volume(*block) * kernel.minBlocks.value_or(0) : 0;
  if (!threads && !kernel.maxRegisters)
    error("needs .maxnreg, or a block size and .minnctapersm");
  // Registers are allocated in eights.
  kernel.registersAtEntry =
      kernel.maxRegisters
          ? (*kernel.maxRegisters + 7) / 8 * 8
          : std::min<uint64_t>(kRegistersPerMultiprocessor / threads / 8 * 8,
                               256);
}

void Decoder::convergeAligned() {
  require("sync");
  require("aligned");
  convergeWholeWarp();
}

void Decoder::holdInFlight(std::span<const Reg> sources) {
  use.role = RegisterUse::Product;
  use.writes.insert(use.writes.end(), sources.begin(), sources.end());
}

void Decoder::unknown() const {
  fail(CUDA_ERROR_INVALID_PTX, "PTX line ", statement.line,
       ": unknown instruction '", statement.opcode, "'");
}

void Decoder::error(const std::string &message) const {
  fail(CUDA_ERROR_INVALID_PTX, "PTX line ", statement.line, ": '",
       statement.opcode, "' ", message);
}

bool Decoder::accept(std::string_view modifier) {
  auto found = std::ranges::find(modifiers, modifier);
  if (found == modifiers.end())
    return false;
  modifiers.erase(found);
  return true;
}

void Decoder::require(std::string_view modifier) {
  if (!accept(modifier))
    unknown();
}

std::string_view
Decoder::choose(std::initializer_list<std::string_view> choices) {
  auto found = std::ranges::find_first_of(modifiers, choices);
  if (found == modifiers.end())
    return "";
  std::string_view chosen = *found;
  modifiers.erase(found);
  return chosen;
}

void Decoder::ignore(std::initializer_list<std::string_view> prefixes) {
  for (std::string_view prefix : prefixes)
    std::erase_if(modifiers, [&](std::string_view modifier) {
      return modifier.starts_with(prefix);
    });
}

Type Decoder::type() {
  for (std::string_view modifier : modifiers)
    if (std::optional<Type> parsed = parseType(modifier)) {
      accept(modifier);
      return *parsed;
    }
  unknown();
}

bool Decoder::hasFloatType() const {
  std::optional<Type> last;
  for (std::string_view modifier : modifiers)
    if (std::optional<Type> parsed = parseType(modifier))
      last = parsed;
  return last && last->isFloat();
}

const Operand &Decoder::operand(size_t index) {
  if (index >= operandCount())
    error("has too few operands");
  operandsUsed = std::max(operandsUsed, index + 1);
  return statement.operands[index];
}

const std::vector<Term> &Decoder::terms(size_t index, size_t count) {
  const Operand &found = operand(index);
  if (found.isAddress || found.terms.size() != count)
    error(concat("needs ", count, " value(s) as operand ", index + 1));
  return found.terms;
}

Symbol &Decoder::symbol(const Term &term) {
  Symbol *found = statement.scope->find(term.name);
  if (!found)
    error(concat("uses '", term.name, "', which is not declared"));
  return *found;
}

Reg Decoder::checkedRegister(const Term &term, Type type) {
  if (term.name.empty() || symbol(term).kind != Symbol::Register)
    error("needs a register");
  const Symbol &found = symbol(term);
  if (exactWidths ? found.type.bits != type.bits : found.type.bits < type.bits)
    error(concat("needs ", +type.bits, " bits, but '", term.name, "' has ",
                 +found.type.bits));
  return registers.named(found);
}

Reg Decoder::constant(uint64_t value, bool wide) {
  return registers.constant(value, wide);
}

Reg Decoder::read(const Term &term, Type type) {
  bool wide = type.bits == 64;
  if (term.name.empty()) {
    uint64_t bits = type == kPred ? term.bits != 0 : term.bits;
    if (term.real && !std::isnan(*term.real))
      bits = wide ? toWord(*term.real) : toWord(static_cast<float>(*term.real));
    return constant(bits, wide);
  }
  if (SpecialValue value = findSpecialRegister(term.name); value && !wide)
    return registers.special(std::move(value));
  const Symbol &found = symbol(term);
  if (found.kind != Symbol::Register)
    return constant(found.value + term.bits, wide);
  if (term.negated || term.bits)
    error(concat("cannot negate or offset '", term.name, "'"));
  return use.reads.emplace_back(checkedRegister(term, type));
}

Reg Decoder::write(const Term &term, Type type) {
  return term.name == "_"
             ? registers.fresh(type.bits == 64)
             : use.writes.emplace_back(checkedRegister(term, type));
}

std::vector<Reg> Decoder::sources(size_t index, Type type, size_t count) {
  std::vector<Reg> regs;
  for (const Term &term : terms(index, count))
    regs.push_back(read(term, type));
  return regs;
}

std::vector<Reg> Decoder::targets(size_t index, Type type, size_t count) {
  std::vector<Reg> regs;
  for (const Term &term : terms(index, count))
    regs.push_back(write(term, type));
  return regs;
}

Reg Decoder::scratch() { return registers.fresh(false); }

std::pair<Reg, Reg> Decoder::targetAndPredicate(size_t index, Type type) {
  if (termCount(index) == 1)
    return {target(index, type), scratch()};
  const std::vector<Term> &pair = terms(index, 2);
  return {write(pair[0], type), write(pair[1], kPred)};
}

bool Decoder::isPredicate(size_t index) {
  const Term &term = terms(index, 1)[0];
  return !term.name.empty() && symbol(term).type == kPred;
}

Condition Decoder::condition(size_t index) {
  Term term = terms(index, 1)[0];
  bool negated = std::exchange(term.negated, false);
  return {read(term, kPred), negated};
}

Address Decoder::address(size_t index) {
  const Operand &found = operand(index);
  if (!found.isAddress || found.terms.size() != 1)
    error(concat("needs an address as operand ", index + 1));
  return addressOf(found.terms[0]);
}

std::pair<Address, std::vector<Reg>> Decoder::indexedAddress(size_t index,
                                                             size_t count) {
  const Operand &found = operand(index);
  if (!found.isAddress || found.terms.size() != count + 1)
    error(concat("needs an address and ", count, " coordinate(s) as operand ",
                 index + 1));
  std::vector<Reg> coordinates;
  for (const Term &term : std::span(found.terms).subspan(1))
    coordinates.push_back(read(term, kS32));
  return {addressOf(found.terms[0]), coordinates};
}

Address Decoder::addressOf(const Term &term) {
  if (term.name.empty())
    return {constant(0, true), term.bits};
  const Symbol &base = symbol(term);
  if (base.kind == Symbol::Register)
    return {registers.named(base), term.bits};
  return {constant(0, true), base.value + term.bits};
}

uint64_t Decoder::immediate(size_t index) {
  const Term &term = terms(index, 1)[0];
  if (!term.name.empty())
    error(concat("needs a constant as operand ", index + 1));
  return term.bits;
}

std::vector<uint32_t> Decoder::labels(size_t index) {
  const std::vector<Term> &written = terms(index, 1);
  const Symbol &table = symbol(written[0]);
  std::vector<uint32_t> places;
  for (const Term &term :
       table.kind == Symbol::LabelTable ? table.labels : written) {
    if (symbol(term).kind != Symbol::Label)
      error("needs a label");
    places.push_back(symbol(term).value);
  }
  return places;
}

void decodeKernel(Kernel &kernel, std::span<const Statement> statements) {
  layOutSharedMemory(kernel, statements);
  RegisterAllocator registers(kernel);
  std::vector<RegisterUse> uses;
  for (const Statement &statement : statements) {
    Decoder decoder(statement, kernel, registers);
    kernel.code.push_back(decoder.decode());
    kernel.lines.push_back({statement.line, std::string(statement.opcode)});
    uses.push_back(decoder.takeRegisterUse());
  }
  watchRegisters(kernel, uses);
}

} // namespace meshattn::emulator
