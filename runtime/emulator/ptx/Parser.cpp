// PTX text to statements. The parser knows directives and operand syntax, and
// nothing of any opcode.

#include "emulator/Failure.h"
#include "emulator/ptx/Syntax.h"

#include <algorithm>
#include <cctype>
#include <cstring>
#include <deque>

namespace meshattn::emulator {
namespace {

bool isDigit(char c) { return c >= '0' && c <= '9'; }

/// A token is a word (dots and `::` included), a string or one character.
class Lexer {
public:
  explicit Lexer(std::string_view text) : rest(text) { advance(); }

  std::string_view peek() const { return token; }
  unsigned line() const { return tokenLine; }

  std::string_view take() {
    if (token.empty())
      error("unexpected end of text");
    std::string_view taken = token;
    advance();
    return taken;
  }

  bool accept(std::string_view wanted) {
    bool found = token == wanted;
    if (found)
      advance();
    return found;
  }

  void expect(std::string_view wanted) {
    if (!accept(wanted))
      error(concat("expected '", wanted, "', found '", token, "'"));
  }

  [[noreturn]] void error(const std::string &message) const {
    fail(CUDA_ERROR_INVALID_PTX, "PTX line ", tokenLine, ": ", message);
  }

private:
  std::string_view consume(size_t count) {
    std::string_view front = rest.substr(0, count);
    tokenLine += std::ranges::count(front, '\n');
    rest.remove_prefix(front.size());
    return front;
  }

  size_t lengthThrough(std::string_view closer, size_t from) const {
    size_t at = rest.find(closer, from);
    return at == std::string_view::npos ? rest.size() : at + closer.size();
  }

  void advance() {
    for (;;) {
      consume(rest.find_first_not_of(" \t\r\n"));
      if (rest.starts_with("//"))
        consume(lengthThrough("\n", 2));
      else if (rest.starts_with("/*"))
        consume(lengthThrough("*/", 2));
      else
        break;
    }
    size_t length =
        rest.starts_with('"') ? lengthThrough("\"", 1) : wordLength();
    token = consume(std::max<size_t>(length, 1));
  }

  size_t wordLength() const {
    size_t length = 0;
    while (length < rest.size()) {
      auto c = static_cast<unsigned char>(rest[length]);
      if (rest.substr(length, 2) == "::")
        length += 2;
      else if (std::isalnum(c) || c == '_' || c == '$' || c == '%' || c == '.')
        ++length;
      else
        break;
    }
    return length;
  }

  std::string_view rest, token;
  unsigned tokenLine = 1;
};

struct Variable {
  std::string_view name;
  Type type = kB32;
  uint32_t size = 0, alignment = 1;
  bool unsized = false; // `name[]`
};

class Parser {
public:
  Parser(std::string_view text, unsigned arch, const PlaceVariable &place)
      : lexer(text), arch(arch), placeVariable(place) {}

  std::vector<Kernel> parseModule() {
    if (!lexer.accept(".version"))
      lexer.error("a module must be PTX text that starts with .version");
    lexer.take();
    lexer.expect(".target");
    parseTarget();
    std::vector<Kernel> kernels;
    Scope &scope = scopes.emplace_back();
    while (!lexer.peek().empty()) {
      if (lexer.accept(".entry"))
        kernels.push_back(parseKernel(scope));
      else if (lexer.accept(".address_size"))
        lexer.expect("64");
      else if (lexer.accept(".func") || lexer.accept(".section"))
        skipDefinition();
      else if (lexer.accept(".global") || lexer.accept(".const"))
        parseDeviceVariable(scope);
      else if (!lexer.accept(".visible") && !lexer.accept(".weak") &&
               !parseCommonDirective(scope))
        lexer.error(concat("unknown directive '", lexer.peek(), "'"));
    }
    return kernels;
  }

private:
  void parseTarget() {
    std::string target(lexer.take());
    if (!target.starts_with("sm_"))
      lexer.error(concat("unknown target '", target, "'"));
    wantedArch = std::strtoul(target.c_str() + 3, nullptr, 10);
    wantsExactArch = target.ends_with('a');
    if (wantedArch > arch || (wantsExactArch && wantedArch != arch))
      lexer.error(concat("PTX for ", target, " cannot run on sm_", arch));
    while (lexer.accept(","))
      lexer.take();
  }

  /// Skips through a `;` or a braced body.
  void skipDefinition() {
    for (int depth = 0;;) {
      std::string_view token = lexer.take();
      depth += (token == "{") - (token == "}");
      if (depth == 0 && (token == "}" || token == ";"))
        return;
    }
  }

  /// Directives that may stand inside or outside a kernel.
  bool parseCommonDirective(Scope &scope) {
    if (lexer.peek() == ".loc" || lexer.peek() == ".file") {
      for (unsigned line = lexer.line();
           lexer.line() == line && !lexer.peek().empty();)
        lexer.take();
    } else if (lexer.accept(".pragma")) {
      skipDefinition();
    } else if (lexer.accept(".shared")) {
      Variable variable = parseVariable();
      declare(
          scope, variable.name,
          {.kind = variable.unsized ? Symbol::DynamicShared : Symbol::Shared,
           .size = variable.size,
           .alignment = variable.alignment});
      lexer.expect(";");
    } else {
      return lexer.accept(".extern");
    }
    return true;
  }

  void declare(Scope &scope, std::string_view name, Symbol symbol) {
    if (!scope.symbols.emplace(name, std::move(symbol)).second)
      lexer.error(concat("'", name, "' is declared twice"));
  }

  Term parseLiteral() {
    bool minus = lexer.accept("-");
    std::string text(lexer.take());
    Term term;
    char *end = nullptr;
    if (text.starts_with("0f") || text.starts_with("0F")) {
      term.bits = std::strtoull(text.c_str() + 2, &end, 16);
      term.real = std::bit_cast<float>(static_cast<uint32_t>(term.bits));
    } else if (text.starts_with("0d") || text.starts_with("0D")) {
      term.bits = std::strtoull(text.c_str() + 2, &end, 16);
      term.real = std::bit_cast<double>(term.bits);
    } else if (text.find('.') != std::string::npos) {
      term.real = std::strtod(text.c_str(), &end);
    } else {
      bool binary = text.starts_with("0b");
      term.bits =
          std::strtoull(text.c_str() + (binary ? 2 : 0), &end, binary ? 2 : 0);
      end += *end == 'U';
    }
    if (!isDigit(text[0]) || *end)
      lexer.error(concat("expected a number, found '", text, "'"));
    if (minus && term.real)
      term.real = -*term.real;
    else if (minus)
      term.bits = -term.bits;
    return term;
  }

  /// A size or a count, small enough that sums of them do not overflow.
  uint32_t checkSize(uint64_t size) {
    if (size > 1U << 26)
      lexer.error(concat("the size ", size, " is too large"));
    return size;
  }
  uint32_t parseSize() { return checkSize(parseLiteral().bits); }

  Term parseTerm() {
    Term term;
    if (lexer.accept("WARP_SZ"))
      return {.bits = kLanes};
    std::string_view next = lexer.peek();
    if (next.empty() || next == "-" || isDigit(next[0]))
      return parseLiteral();
    term.negated = lexer.accept("!");
    term.name = lexer.take();
    if (lexer.accept("+") || lexer.peek() == "-")
      term.bits = parseLiteral().bits;
    return term;
  }

  std::vector<Term> parseTerms(std::string_view separator) {
    std::vector<Term> terms;
    do
      terms.push_back(parseTerm());
    while (lexer.accept(separator));
    return terms;
  }

  Operand parseOperand() {
    bool isAddress = lexer.accept("[");
    if (!isAddress && !lexer.accept("{"))
      return {parseTerms("|")};
    Operand operand{isAddress ? std::vector{parseTerm()} : parseTerms(","),
                    isAddress};
    if (isAddress && lexer.accept(",")) {
      lexer.expect("{");
      for (const Term &coordinate : parseTerms(","))
        operand.terms.push_back(coordinate);
      lexer.expect("}");
    }
    lexer.expect(isAddress ? "]" : "}");
    return operand;
  }

  Variable parseVariable() {
    Variable variable;
    bool isPointer = false; // An `.align` after `.ptr` is the pointee's.
    while (lexer.peek().starts_with('.')) {
      std::string_view word = lexer.take();
      if (std::optional<Type> type = parseType(word.substr(1))) {
        variable.type = *type;
      } else if (word.ends_with(".align")) {
        uint32_t alignment = std::max(parseSize(), 1U);
        if (!isPointer && word == ".align")
          variable.alignment = alignment;
      } else if (word.starts_with(".ptr") || isPointer) {
        isPointer = true;
      } else {
        lexer.error(concat("unknown attribute '", word, "'"));
      }
    }
    variable.name = lexer.take();
    variable.size = variable.type.bytes();
    variable.alignment = std::max(variable.alignment, variable.size);
    while (lexer.accept("[")) {
      variable.unsized = lexer.peek() == "]";
      variable.size = variable.unsized
                          ? 0
                          : checkSize(uint64_t{variable.size} * parseSize());
      lexer.expect("]");
    }
    return variable;
  }

  void parseDeviceVariable(Scope &scope) {
    Variable variable = parseVariable();
    std::vector<std::byte> bytes;
    if (lexer.accept("="))
      for (const Term &term : parseOperand().terms) {
        if (!term.name.empty())
          lexer.error("an initialiser must be a number");
        auto value = std::as_bytes(std::span(&term.bits, 1))
                         .first(variable.type.bytes());
        bytes.insert(bytes.end(), value.begin(), value.end());
      }
    lexer.expect(";");
    bytes.resize(std::max<size_t>(bytes.size(), variable.size));
    declare(scope, variable.name,
            {.kind = Symbol::Placed, .value = placeVariable(bytes)});
  }

  /// Declares a parameter or local variable after the `end` of its space.
  Kernel::Parameter parsePlacedVariable(Scope &scope, uint32_t &end) {
    Variable variable = parseVariable();
    uint32_t offset = append(end, variable.size, variable.alignment);
    checkSize(end);
    declare(scope, variable.name, {.kind = Symbol::Placed, .value = offset});
    return {offset, variable.size};
  }

  void parseRegisters(Scope &scope, std::string_view typeName) {
    std::optional<Type> type = parseType(typeName.substr(1));
    if (!type)
      lexer.error(concat("unknown register type '", typeName, "'"));
    do {
      std::string_view name = lexer.take();
      if (lexer.accept("<")) {
        scope.ranges[name] = {*type, parseSize()};
        lexer.expect(">");
      } else {
        declare(scope, name, {Symbol::Register, *type});
      }
    } while (lexer.accept(","));
    lexer.expect(";");
  }

  void parseCluster(Kernel &kernel) {
    Dim3 size = parseDim3();
    if (kernel.target < 90)
      lexer.error("a cluster needs sm_90");
    if (size[0] == 0 || volume(size) != size[0])
      lexer.error("the emulator's clusters lie along x");
    kernel.clusterBlocks = size[0];
  }

  Dim3 parseDim3() {
    Dim3 size = {parseSize(), 1, 1};
    for (size_t axis = 1; axis < size.size() && lexer.accept(","); ++axis)
      size[axis] = parseSize();
    return size;
  }

  Kernel parseKernel(Scope &moduleScope) {
    Kernel kernel;
    kernel.name = lexer.take();
    kernel.target = wantedArch;
    kernel.isTargetSpecific = wantsExactArch;
    try {
      Scope &scope = scopes.emplace_back(Scope{&moduleScope});
      if (lexer.accept("(") && !lexer.accept(")")) {
        do {
          lexer.expect(".param");
          kernel.parameters.push_back(
              parsePlacedVariable(scope, kernel.parameterBytes));
        } while (lexer.accept(","));
        lexer.expect(")");
      }
      while (!lexer.accept("{")) {
        if (lexer.accept(".maxntid"))
          kernel.maxThreads = parseDim3();
        else if (lexer.accept(".reqntid"))
          kernel.requiredThreads = parseDim3();
        else if (lexer.accept(".reqnctapercluster"))
          parseCluster(kernel);
        else if (lexer.accept(".explicitcluster"))
          continue;
        else if (lexer.accept(".minnctapersm"))
          kernel.minBlocks = parseSize();
        else if (lexer.accept(".maxnreg"))
          kernel.maxRegisters = parseSize();
        else if (!parseCommonDirective(scope))
          lexer.error(concat("unknown directive '", lexer.peek(), "'"));
      }
      decodeKernel(kernel, parseBody(kernel, scope));
    } catch (const Failure &failure) {
      fail(failure.status, "kernel '", kernel.name, "', ", failure.what());
    }
    return kernel;
  }

  std::vector<Statement> parseBody(Kernel &kernel, Scope &outermost) {
    std::vector<Statement> body;
    for (Scope *scope = &outermost; scope != outermost.parent;) {
      if (lexer.accept("{")) {
        scope = &scopes.emplace_back(Scope{scope});
      } else if (lexer.accept("}")) {
        scope = scope->parent;
      } else if (lexer.peek().starts_with(".reg")) {
        std::string_view attached = lexer.take().substr(4);
        parseRegisters(*scope, attached.empty() ? lexer.take() : attached);
      } else if (lexer.accept(".local")) {
        parsePlacedVariable(*scope, kernel.localBytes);
        lexer.expect(";");
      } else if (!lexer.accept(";") && !parseCommonDirective(*scope)) {
        parseStatement(*scope, body);
      }
    }
    body.push_back({lexer.line(), &outermost, std::nullopt, "exit"});
    return body;
  }

  void parseStatement(Scope &scope, std::vector<Statement> &body) {
    Statement statement{lexer.line(), &scope};
    if (lexer.accept("@"))
      statement.guard = parseTerm();
    if (lexer.peek().starts_with('.'))
      lexer.error(concat("unknown directive '", lexer.peek(), "'"));
    statement.opcode = lexer.take();
    if (lexer.accept(":")) {
      Symbol label{.kind = Symbol::Label, .value = body.size()};
      if (lexer.accept(".branchtargets"))
        label = {.kind = Symbol::LabelTable, .labels = parseTerms(",")};
      declare(scope, statement.opcode, std::move(label));
      return;
    }
    if (lexer.peek() != ";")
      do
        statement.operands.push_back(parseOperand());
      while (lexer.accept(","));
    lexer.expect(";");
    body.push_back(std::move(statement));
  }

  Lexer lexer;
  unsigned arch;
  unsigned long wantedArch = 0;
  bool wantsExactArch = false;
  const PlaceVariable &placeVariable;
  std::deque<Scope> scopes;
};

} // namespace

std::optional<Type> parseType(std::string_view name) {
  static const std::unordered_map<std::string, Type> kTypes = [] {
    std::unordered_map<std::string, Type> types = {
        {"pred", kPred},
        {"f16", kF16},
        {"bf16", kBF16},
        {"f32", kF32},
        {"f64", kF64},
        {"f16x2", {Type::Float, 32, true}},
        {"bf16x2", {Type::BFloat, 32, true}}};
    for (uint8_t bits : {8, 16, 32, 64}) {
      types["b" + std::to_string(bits)] = {Type::Bits, bits};
      types["u" + std::to_string(bits)] = {Type::Unsigned, bits};
      types["s" + std::to_string(bits)] = {Type::Signed, bits};
    }
    return types;
  }();
  auto found = kTypes.find(std::string(name));
  return found == kTypes.end() ? std::nullopt : std::optional(found->second);
}

Symbol *Scope::find(std::string_view name) {
  size_t stem = name.find_last_not_of("0123456789") + 1;
  for (Scope *scope = this; scope; scope = scope->parent) {
    if (auto found = scope->symbols.find(name); found != scope->symbols.end())
      return &found->second;
    // A member of a range becomes a symbol when it is first used.
    auto range = scope->ranges.find(name.substr(0, stem));
    if (range != scope->ranges.end() && stem < name.size() &&
        std::strtoull(std::string(name.substr(stem)).c_str(), nullptr, 10) <
            range->second.count)
      return &(scope->symbols[name] = {Symbol::Register, range->second.type});
  }
  return nullptr;
}

std::vector<Kernel> parseModule(std::string_view text, unsigned arch,
                                const PlaceVariable &placeVariable) {
  return Parser(text, arch, placeVariable).parseModule();
}

} // namespace meshattn::emulator
