// What the parser hands to the decoder: a kernel's statements, split into
// operands, with the scopes in which their names resolve.

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_SYNTAX_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_SYNTAX_H

#include "emulator/ptx/Numbers.h"
#include "emulator/ptx/Program.h"

#include <unordered_map>

namespace meshattn::emulator {

/// A name, a literal, or a name plus an integer.
struct Term {
  std::string_view name;
  uint64_t bits = 0;
  std::optional<double> real; // Set, as well as `bits`, by a float literal.
  bool negated = false;       // `!p`
};

/// One term, or those of `{a, b}`, `p|q`, `[a + 4]` or `[a, {x, y}]`.
struct Operand {
  std::vector<Term> terms;
  bool isAddress = false;
};

struct Symbol {
  enum Kind : uint8_t {
    Register,
    Label,
    LabelTable,
    Shared,
    DynamicShared,
    Placed
  };
  Kind kind;
  Type type = kB32;
  /// A label's instruction, or a variable's address in its state space.
  uint64_t value = 0;
  uint32_t size = 0, alignment = 1;
  std::vector<Term> labels;
};

struct Scope {
  struct RegisterRange {
    Type type;
    uint64_t count;
  };
  Scope *parent = nullptr;
  std::unordered_map<std::string_view, Symbol> symbols;
  std::unordered_map<std::string_view, RegisterRange> ranges; // `%r<8>`

  /// The symbol that `name` means here, or null.
  Symbol *find(std::string_view name);
};

struct Statement {
  unsigned line;
  Scope *scope;
  std::optional<Term> guard;
  std::string_view opcode;
  std::vector<Operand> operands;
};

/// Reserves `size` bytes after `end`, which it advances.
inline uint32_t append(uint32_t &end, uint32_t size, uint32_t alignment) {
  uint32_t start = (end + alignment - 1) / alignment * alignment;
  end = start + size;
  return start;
}

/// Fills in the code, registers and shared-memory layout of `kernel`.
void decodeKernel(Kernel &kernel, std::span<const Statement> statements);

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_SYNTAX_H
