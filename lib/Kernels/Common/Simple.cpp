#include "Kernels/Common/Simple.h"

#include "Kernels/Common/Parallel.h"
#include "Kernels/Common/Visibility.h"
#include "llvm/Support/FormatVariadic.h"

#include <limits>

using namespace mlir;

namespace meshattn::kernels {
namespace {

using Names = std::initializer_list<const char *>;

/// The parameters of a kernel with one output and at most one input.
std::vector<Parameter> signature(const char *input, const char *output,
                                 std::initializer_list<Names> integers) {
  std::vector<Parameter> parameters;
  if (input)
    parameters.push_back({input, Parameter::Kind::Input});
  parameters.push_back({output, Parameter::Kind::Output});
  for (Names names : integers)
    for (const char *name : names)
      parameters.push_back({name, Parameter::Kind::Integer});
  return parameters;
}

constexpr Names kOrder = {"size", "devices", "chunk", "mirrored", "local"};

/// One chunk of a token order: items that are consecutive both in their piece
/// and in the global tensor.
struct Chunk {
  Chunk(const Arguments &order, Expr piece, Expr number) {
    Expr isMirrored = (order["mirrored"] != 0) & ((number & 1) != 0);
    Expr place = select(isMirrored, order["devices"] - 1 - piece, piece);
    local = number * order["chunk"];
    global = (number * order["devices"] + place) * order["chunk"];
    length = min(order["chunk"], order["local"] - local);
    real = min(length, order["size"] - global);
  }

  static Expr count(const Arguments &order) {
    return ceilDiv(order["local"], order["chunk"]);
  }
  /// The items in a piece, rounded up to whole chunks.
  static int64_t itemCount(IntegerLookup order) {
    return order("local") == 0 ? 0
                               : llvm::alignTo(order("local"), order("chunk"));
  }

  /// Where its first item is.
  Expr local, global;
  /// Its items, and how many are not padding, which may be negative.
  Expr length, real;
};

/// Which side of attention the lengths of the keys act on.
enum class Lengths : uint8_t { None, Queries, Keys };

class PieceTags final : public ParallelKernel {
public:
  PieceTags(bool hasPositions, bool hasSegments, Lengths lengths)
      : ParallelKernel(3 * sizeof(int32_t)), hasPositions(hasPositions),
        hasSegments(hasSegments), lengths(lengths) {}
  std::string name() const override {
    return llvm::formatv("tags{0}{1}{2}{3}", hasPositions ? "_positions" : "",
                         hasSegments ? "_segments" : "",
                         lengths == Lengths::Queries ? "_shifted" : "",
                         lengths == Lengths::Keys ? "_cut" : "");
  }
  std::vector<Parameter> parameters() const override {
    std::vector<Parameter> all = signature(
        nullptr, "tags",
        {{"rows", "piece", "position_offset", "block", "padded_block"},
         kOrder});
    auto addInput = [&](const char *name) {
      all.insert(all.begin(), {name, Parameter::Kind::Input});
    };
    if (lengths != Lengths::None) {
      addInput("lengths");
      all.push_back({"keys", Parameter::Kind::Integer});
    }
    if (hasSegments)
      addInput("segments");
    if (hasPositions)
      addInput("positions");
    return all;
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["rows"], Chunk::count(arguments), arguments["chunk"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("rows") * Chunk::itemCount(integer);
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Type i32 = emit.getI32Type();
    Expr row = coordinates[0], piece = arguments["piece"];
    Chunk chunk(arguments, piece, coordinates[1]);
    Expr plane = arguments["local"];
    Expr offset = arguments["position_offset"], end = arguments["size"];
    if (lengths != Lengths::None) {
      Expr length = arguments.buffer("lengths", i32).load(row).to(end.type());
      length = min(max(length, 0), arguments["keys"]);
      if (lengths == Lengths::Keys)
        end = min(end, length);
      else
        offset = offset + length - arguments["keys"];
    }
    Expr exists = (piece >= 0) & (piece < arguments["devices"]);
    Pointer tags =
        arguments.buffer("tags", i32) + (row * 3 * plane + chunk.local);
    span.below(chunk.length).forEach([&](Expr item) {
      auto given = [&](StringRef name) {
        return arguments.buffer(name, i32).load(row * plane + chunk.local +
                                                item);
      };
      Expr slot = chunk.global + item;
      Expr block = slot / arguments["padded_block"];
      Expr within = slot - block * arguments["padded_block"];
      Expr index = block * arguments["block"] + within;
      Expr segment = hasSegments ? given("segments") : emit.i32(0);
      Expr isReal = exists & (within < arguments["block"]) & (index < end) &
                    (segment >= 0);
      tags.store(item, select(isReal, index.to(i32), -1));
      tags.store(plane + item,
                 hasPositions ? given("positions") : (index + offset).to(i32));
      tags.store(2 * plane + item, select(isReal, segment, -1));
    });
  }

  bool hasPositions, hasSegments;
  Lengths lengths;
};

class RunBounds final : public ParallelKernel {
public:
  RunBounds() : ParallelKernel(2 * kRunLength * sizeof(int32_t)) {}
  std::string name() const override { return "bounds"; }
  std::vector<Parameter> parameters() const override {
    return signature("tags", "bounds", {{"rows", "tokens"}});
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["rows"], ceilDiv(arguments["tokens"], kRunLength)};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("rows") *
           llvm::divideCeilSigned(integer("tokens"), kRunLength);
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Type i32 = emit.getI32Type();
    Expr row = coordinates[0], tokens = arguments["tokens"];
    Pointer positions = arguments.buffer("tags", i32) + (row * 3 + 1) * tokens;
    Pointer segments = positions + tokens;
    Pointer bounds =
        arguments.buffer("bounds", i32) + row * ceilDiv(tokens, kRunLength) * 4;
    span.forEach([&](Expr run) {
      Expr top = emit.i32(std::numeric_limits<int32_t>::max());
      Expr bottom = emit.i32(std::numeric_limits<int32_t>::min());
      Expr first = run * kRunLength, end = min(first + kRunLength, tokens);
      Expr padding = emit.i32(-1);
      Exprs found = emit.loop(
          first, end, 1,
          {top, bottom, select(end - first < kRunLength, padding, top),
           padding},
          [&](Expr token, Exprs seen) {
            Expr position = positions.load(token);
            Expr segment = max(segments.load(token), padding);
            Expr isReal = segment >= 0;
            return Exprs{min(seen[0], select(isReal, position, top)),
                         max(seen[1], select(isReal, position, bottom)),
                         min(seen[2], segment), max(seen[3], segment)};
          });
      for (auto [field, value] : llvm::enumerate(found))
        bounds.store(run * 4 + field, value);
    });
  }
};

/// `pack` and `unpack`, which walk the same chunks and copy opposite ways.
class Reorder final : public ParallelKernel {
public:
  Reorder(bool packs, unsigned unit)
      : ParallelKernel(unit), packs(packs), unit(unit) {}
  std::string name() const override {
    return llvm::formatv("{0}_{1}", packs ? "pack" : "unpack", unit);
  }
  std::vector<Parameter> parameters() const override {
    if (packs)
      return signature("source", "target",
                       {{"outer", "inner", "first_piece", "pieces"}, kOrder});
    return signature("source", "target", {{"outer", "inner"}, kOrder});
  }

private:
  StringRef pieces() const { return packs ? "pieces" : "devices"; }
  Exprs extents(const Arguments &arguments) const override {
    return {arguments[pieces()], arguments["outer"], Chunk::count(arguments),
            arguments["chunk"] * arguments["inner"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer(pieces()) * integer("outer") * Chunk::itemCount(integer) *
           integer("inner");
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Expr piece = coordinates[0], outer = coordinates[1];
    Expr inner = arguments["inner"];
    Chunk chunk(arguments, packs ? piece + arguments["first_piece"] : piece,
                coordinates[2]);
    Expr natural = outer * arguments["size"] + chunk.global;
    Expr packed =
        (piece * arguments["outer"] + outer) * arguments["local"] + chunk.local;
    auto at = [&](StringRef buffer, Expr item) {
      return (arguments.buffer(buffer, emit.getI8Type()) + item * inner * unit)
          .address;
    };
    span.below((packs ? chunk.length : chunk.real) * inner)
        .copy(at("target", packs ? packed : natural),
              at("source", packs ? natural : packed), unit, chunk.real * inner);
  }

  bool packs;
  unsigned unit;
};

class Spread final : public ParallelKernel {
public:
  explicit Spread(unsigned unit) : ParallelKernel(unit), unit(unit) {}
  std::string name() const override {
    return llvm::formatv("spread_{0}", unit);
  }
  std::vector<Parameter> parameters() const override {
    return signature(
        "source", "target",
        {{"outer", "inner", "kv_heads", "pieces", "width", "heads_per_piece",
          "group", "head_offset", "kv_head_offset"}});
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["outer"], arguments["pieces"], arguments["width"],
            arguments["inner"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("outer") * integer("pieces") * integer("width") *
           integer("inner");
  }

  void emitRun(Emitter &emit, const Arguments &arguments,
               ArrayRef<Expr> coordinates, const Span &span) const override {
    Expr outer = coordinates[0], piece = coordinates[1], place = coordinates[2];
    Expr inner = arguments["inner"], heads = arguments["kv_heads"];
    Expr firstQuery =
        arguments["head_offset"] + piece * arguments["heads_per_piece"];
    Expr head =
        firstQuery / arguments["group"] - arguments["kv_head_offset"] + place;
    auto at = [&](StringRef buffer, Expr row) {
      return (arguments.buffer(buffer, emit.getI8Type()) + row * inner * unit)
          .address;
    };
    Expr group = outer * arguments["pieces"] + piece;
    span.copy(at("target", group * arguments["width"] + place),
              at("source", outer * heads + max(min(head, heads - 1), 0)), unit,
              inner);
  }

  unsigned unit;
};

class Combine final : public ParallelKernel {
public:
  Combine(Type type, bool sums)
      : ParallelKernel(llvm::divideCeil(type.getIntOrFloatBitWidth(), 8)),
        type(type), sums(sums) {}
  std::string name() const override {
    return llvm::formatv("combine_{0}_{1}", sums ? "sum" : "max", type);
  }
  std::vector<Parameter> parameters() const override {
    return signature("source", "target", {{"count", "blocks"}});
  }
  int64_t blockCount(const Target &, IntegerLookup integer) const override {
    return integer("blocks");
  }

private:
  Exprs extents(const Arguments &arguments) const override {
    return {arguments["count"]};
  }
  int64_t itemCount(IntegerLookup integer) const override {
    return integer("count");
  }
  std::optional<Expr> chosenBlocks(const Arguments &arguments) const override {
    return arguments["blocks"];
  }

  void emitRun(Emitter &emit, const Arguments &arguments, ArrayRef<Expr>,
               const Span &span) const override {
    // A bool takes a byte, and either reduction of bools is "or".
    bool isBool = type.isInteger(1);
    Type stored = isBool ? emit.getI8Type() : type;
    Type wide = type.isFloat() ? emit.getF32Type() : stored;
    Pointer source = arguments.buffer("source", stored);
    Pointer target = arguments.buffer("target", stored);
    span.forEachVector([&](Expr item, int64_t lanes) {
      Expr left = target.load(item, lanes).to(wide);
      Expr right = source.load(item, lanes).to(wide);
      Expr result = sums && !isBool ? left + right : greater(left, right);
      target.store(item, result.to(stored));
    });
  }

  /// As `max`, which LLVM would narrow back to 16 bits and then call libm for.
  Expr greater(Expr left, Expr right) const {
    if (!type.isFloat())
      return max(left, right);
    Expr isNumber = left >= -std::numeric_limits<double>::infinity();
    return select(isNumber, select(left < right, right, left), right);
  }

  Type type;
  bool sums;
};

/// Makes a kernel that copies units of the size that its descriptor gives.
template <typename Copy, typename... Options>
std::unique_ptr<Kernel> getCopy(DictionaryAttr descriptor,
                                ErrorEmitter emitError, Options... options) {
  auto attribute = descriptor.getAs<IntegerAttr>("unit");
  uint64_t unit = attribute ? attribute.getValue().getLimitedValue() : 0;
  if (!llvm::isPowerOf2_64(unit) || unit > 16) {
    emitError() << "kernel " << descriptor
                << " needs a 'unit' of 1, 2, 4, 8 or 16 bytes";
    return nullptr;
  }
  return std::make_unique<Copy>(options..., unit);
}

} // namespace

std::optional<bool> readOption(DictionaryAttr descriptor, StringRef name,
                               ErrorEmitter emitError) {
  if (!descriptor.contains(name))
    return false;
  if (auto flag = descriptor.getAs<BoolAttr>(name))
    return flag.getValue();
  emitError() << "kernel " << descriptor << " needs '" << name
              << "' to be true or false";
  return std::nullopt;
}

std::unique_ptr<Kernel> getTags(DictionaryAttr descriptor,
                                ErrorEmitter emitError) {
  std::optional positions = readOption(descriptor, "positions", emitError);
  if (!positions)
    return nullptr;
  std::optional segments = readOption(descriptor, "segments", emitError);
  if (!segments)
    return nullptr;
  Lengths lengths = Lengths::None;
  if (descriptor.contains("lengths")) {
    auto side = descriptor.getAs<StringAttr>("lengths");
    if (!side || (side != "queries" && side != "keys")) {
      emitError() << "kernel " << descriptor
                  << R"( needs 'lengths' to be "queries" or "keys")";
      return nullptr;
    }
    lengths = side == "keys" ? Lengths::Keys : Lengths::Queries;
  }
  return std::make_unique<PieceTags>(*positions, *segments, lengths);
}

std::unique_ptr<Kernel> getBounds(DictionaryAttr, ErrorEmitter) {
  return std::make_unique<RunBounds>();
}

std::unique_ptr<Kernel> getPack(DictionaryAttr descriptor,
                                ErrorEmitter emitError) {
  return getCopy<Reorder>(descriptor, emitError, /*packs*/ true);
}

std::unique_ptr<Kernel> getUnpack(DictionaryAttr descriptor,
                                  ErrorEmitter emitError) {
  return getCopy<Reorder>(descriptor, emitError, /*packs*/ false);
}

std::unique_ptr<Kernel> getSpread(DictionaryAttr descriptor,
                                  ErrorEmitter emitError) {
  return getCopy<Spread>(descriptor, emitError);
}

std::unique_ptr<Kernel> getCombine(DictionaryAttr descriptor,
                                   ErrorEmitter emitError) {
  auto isElement = [](Type type) {
    return isa<Float32Type, Float16Type, BFloat16Type>(type) ||
           llvm::any_of(std::array{1, 8, 32, 64}, [&](unsigned width) {
             return type.isSignlessInteger(width);
           });
  };
  auto type = descriptor.getAs<TypeAttr>("type");
  if (!type || !isElement(type.getValue())) {
    emitError() << "kernel " << descriptor
                << " needs a 'type' of f32, f16, bf16, i1, i8, i32 or i64";
    return nullptr;
  }
  auto reduction = descriptor.getAs<StringAttr>("reduction");
  if (!reduction || (reduction != "sum" && reduction != "max")) {
    emitError() << "kernel " << descriptor
                << R"( needs a 'reduction' of "sum" or "max")";
    return nullptr;
  }
  return std::make_unique<Combine>(type.getValue(), reduction == "sum");
}

} // namespace meshattn::kernels
