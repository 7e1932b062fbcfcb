#include "meshattn/Compiler/Parse.h"

#include "format/Container.h"
#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "llvm/ADT/StringExtras.h"

using namespace mlir;

namespace meshattn {
namespace {

constexpr size_t kMaxDepth = 1000;

LogicalResult refuse(Location location) {
  return emitError(location)
         << "this is nested more than " << kMaxDepth
         << " deep, which is the limit; brackets, aliases and the operators of "
            "an affine expression count";
}

/// Follows MLIR's tokens just far enough to bound the depth of what they build.
class TextScanner {
public:
  explicit TextScanner(StringRef text) : rest(text) {}

  /// The token at which the limit is passed, or null.
  const char *findExcess() {
    for (skipSpace(); !rest.empty(); skipSpace()) {
      const char *token = rest.data();
      scanToken();
      if (open.back().outer + open.back().item() > kMaxDepth)
        return token;
    }
    return nullptr;
  }

private:
  /// What is within a pair of brackets, as items between commas.
  struct Group {
    size_t item() const { return operators + inner; }

    char closer = 0;
    /// The levels around it.
    size_t outer = 0;
    /// Of the current item: its operators, and the depth of its deepest part.
    size_t operators = 0, inner = 0;
    size_t deepestItem = 0;
  };

  void skipSpace() {
    for (rest = rest.ltrim(kSpace); rest.starts_with("//");
         rest = rest.ltrim(kSpace))
      rest = rest.drop_until([](char c) { return c == '\n' || c == '\r'; });
  }

  /// Takes the rest of the name that starts at `start`.
  StringRef takeName(const char *start, StringRef marks) {
    rest = rest.drop_while(
        [&](char c) { return llvm::isAlnum(c) || marks.contains(c); });
    return {start, static_cast<size_t>(rest.data() - start)};
  }

  bool isNext(char wanted) {
    skipSpace();
    return rest.starts_with(wanted);
  }

  void scanToken() {
    if (rest.consume_front("->"))
      return;
    const char *start = rest.data();
    char first = *start;
    rest = rest.drop_front();
    Group &group = open.back();
    if (size_t kind = kOpeners.find(first); kind != StringRef::npos) {
      if (first != '<' || !isNext('='))
        open.push_back({kClosers[kind], group.outer + group.operators + 1});
    } else if (first == group.closer) {
      size_t depth = 1 + std::max(group.deepestItem, group.item());
      open.pop_back();
      addPart(depth);
    } else if (first == ',') {
      group.deepestItem = std::max(group.deepestItem, group.item());
      group.operators = group.inner = 0;
    } else if (first == '"') {
      while (!rest.empty() && !rest.consume_front("\""))
        rest = rest.substr(rest.front() == '\\' ? 2 : 1);
      if (isNext('('))
        startOp();
    } else if (StringRef("#!%^").contains(first)) {
      // A numbered name ends with its digits.
      if (!rest.empty() && llvm::isDigit(rest.front()))
        rest = rest.drop_while(llvm::isDigit);
      else
        takeName(start, "$._-");
      scanName({start, static_cast<size_t>(rest.data() - start)});
    } else if (llvm::isAlpha(first) || first == '_') {
      StringRef word = takeName(start, "$._");
      if (word == "module" || word.contains('.'))
        startOp();
      else if (llvm::is_contained({"floordiv", "ceildiv", "mod"}, word))
        addOperator();
    } else if (StringRef("+-*").contains(first)) {
      addOperator();
    }
  }

  void scanName(StringRef name) {
    if (name.starts_with('%'))
      startOp();
    else if (open.size() == 1 && isNext('='))
      defined = name;
    else
      addPart(aliases.lookup(name));
  }

  /// At the top level, an op ends the definition of an alias.
  void startOp() {
    if (open.size() == 1)
      defined = {};
  }

  /// An affine expression is always in round or square brackets.
  void addOperator() {
    if (open.back().closer == ')' || open.back().closer == ']')
      ++open.back().operators;
  }

  void addPart(size_t depth) {
    open.back().inner = std::max(open.back().inner, depth);
    if (open.size() == 1 && !defined.empty())
      aliases[defined] = std::max(aliases.lookup(defined), depth);
  }

  static constexpr StringLiteral kOpeners = "([{<", kClosers = ")]}>";
  /// MLIR passes over a zero byte too.
  static constexpr StringRef kSpace{" \t\n\r\0", 5};

  StringRef rest;
  SmallVector<Group> open{Group()};
  llvm::StringMap<size_t> aliases;
  /// The alias whose definition is being read, if any.
  StringRef defined;
};

/// Measures attributes and types. It recurses no deeper than the limit.
class AttributeDepths {
public:
  bool areWithinLimit(Operation *op) {
    size_t depth =
        std::max(of(op->getAttrDictionary()), of(LocationAttr(op->getLoc())));
    for (Type type : op->getResultTypes())
      depth = std::max(depth, of(type));
    for (Region &region : op->getRegions())
      for (Block &block : region)
        for (BlockArgument argument : block.getArguments())
          depth = std::max({depth, of(argument.getType()),
                            of(LocationAttr(argument.getLoc()))});
    return depth <= kMaxDepth;
  }

private:
  template <typename Element>
  size_t of(Element element, size_t outer = 0) {
    if (outer > kMaxDepth)
      return outer;
    auto [known, isNew] = depths.try_emplace(element.getAsOpaquePointer());
    if (!isNew)
      return known->second;
    size_t depth = 0;
    auto add = [&](auto part) {
      depth = std::max(depth, 1 + of(part, outer + 1));
    };
    element.walkImmediateSubElements([&](Attribute part) { add(part); },
                                     [&](Type part) { add(part); });
    return depths[element.getAsOpaquePointer()] = depth;
  }

  DenseMap<const void *, size_t> depths;
};

/// Bytecode does not show its depth until it is read. If `block` is too deep,
/// empties it from the inside out, since a destructor would recurse.
bool eraseIfTooDeep(Block &block) {
  SmallVector<std::pair<Operation *, size_t>> ops;
  for (Operation &op : block)
    ops.emplace_back(&op, 0);
  AttributeDepths attributes;
  bool isTooDeep = false;
  for (size_t next = 0; next < ops.size(); ++next) {
    auto [op, depth] = ops[next];
    isTooDeep =
        isTooDeep || depth > kMaxDepth || !attributes.areWithinLimit(op);
    for (Region &region : op->getRegions())
      for (Operation &inner : region.getOps())
        ops.emplace_back(&inner, depth + 1);
  }
  if (!isTooDeep)
    return false;
  for (Operation *op : llvm::reverse(llvm::make_first_range(ops))) {
    op->dropAllDefinedValueUses();
    op->erase();
  }
  return true;
}

Location placeIn(llvm::MemoryBufferRef source, MLIRContext *context,
                 size_t line = 0, size_t column = 0) {
  return FileLineColLoc::get(context, source.getBufferIdentifier(), line,
                             column);
}

/// The parser would quote such a file's bytes at the terminal.
LogicalResult verifyNotBinary(llvm::MemoryBufferRef source,
                              MLIRContext *context) {
  StringRef start = source.getBuffer().take_front(64);
  auto isControl = [](unsigned char c) { return c < ' ' && !llvm::isSpace(c); };
  if (isBytecode(source) || llvm::none_of(start, isControl))
    return success();
  StringRef kind = "it is a binary file";
  if (start.starts_with("PK"))
    kind = "it is a zip archive, such as a .pt2, .pt or .npz file";
  else if (start.starts_with("\xFF\xFE") || start.starts_with("\xFE\xFF"))
    kind = "it is UTF-16 text; save it as UTF-8";
  else if (start.starts_with({format::kMagic.data(), format::kMagic.size()}))
    kind = "it is a compiled artifact, for meshattn-run";
  return emitError(UnknownLoc::get(context))
         << source.getBufferIdentifier() << " is not an MLIR program: " << kind;
}

LogicalResult verifyNesting(llvm::MemoryBufferRef source,
                            MLIRContext *context) {
  StringRef text = source.getBuffer();
  if (isBytecode(source)) {
    for (size_t end = 0;
         (end = text.find("affine_", end)) != StringRef::npos;) {
      size_t start = std::exchange(end, text.find('\0', end));
      if (TextScanner(text.slice(start, end)).findExcess())
        return refuse(placeIn(source, context));
    }
    return success();
  }
  const char *excess = TextScanner(text).findExcess();
  if (!excess)
    return success();
  StringRef before = text.take_front(excess - text.data());
  return refuse(placeIn(source, context, before.count('\n') + 1,
                        before.size() - before.rfind('\n')));
}

} // namespace

std::unique_ptr<llvm::MemoryBuffer> checkSource(llvm::MemoryBufferRef source,
                                                MLIRContext *context) {
  StringRef bytes = source.getBuffer();
  bytes.consume_front("\xEF\xBB\xBF");
  source = {bytes, source.getBufferIdentifier()};
  if (failed(verifyNotBinary(source, context)) ||
      failed(verifyNesting(source, context)))
    return nullptr;
  return llvm::MemoryBuffer::getMemBuffer(source);
}

OwningOpRef<ModuleOp> parseProgram(const llvm::SourceMgr &sources,
                                   MLIRContext *context) {
  llvm::MemoryBufferRef source =
      *sources.getMemoryBuffer(sources.getMainFileID());
  std::unique_ptr<llvm::MemoryBuffer> checked = checkSource(source, context);
  if (!checked)
    return {};
  if (!isBytecode(source)) {
    llvm::SourceMgr text;
    text.AddNewSourceBuffer(std::move(checked), llvm::SMLoc());
    return parseSourceFile<ModuleOp>(text, context);
  }
  Block block;
  Location location = placeIn(source, context);
  if (failed(readBytecodeFile(
          source, &block, ParserConfig(context, /*verifyAfterParse=*/false))))
    return {};
  if (eraseIfTooDeep(block)) {
    (void)refuse(location);
    return {};
  }
  OwningOpRef<ModuleOp> module =
      detail::constructContainerOpForParserIfNecessary<ModuleOp>(
          &block, context, location);
  return module && succeeded(verify(*module)) ? std::move(module) : nullptr;
}

} // namespace meshattn
