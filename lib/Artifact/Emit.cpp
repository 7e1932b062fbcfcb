#include "meshattn/Artifact/Emit.h"

#include "Artifact/Expressions.h"
#include "format/Container.h"
#include "meshattn/Dialect/Exec/IR/Exec.h"
#include "meshattn/Dialect/Spmd/Transforms/Annotations.h"
#include "meshattn/Target/ScheduledKernel.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/TargetParser/Triple.h"

#include <bit>

using namespace mlir;

namespace meshattn {
namespace {

using Commands = std::vector<std::unique_ptr<format::CommandT>>;

/// A GPU's grid has at most this many blocks along its first dimension.
constexpr int64_t kMaxBlocks = std::numeric_limits<int32_t>::max();

/// The format allows 1,024, and a loop's bounds take a few more than were
/// written.
constexpr unsigned kMaxIndexDepth = 1000;

/// Our enumerations list their cases in the format's order.
template <typename To, typename From>
constexpr To sameCase(From value) {
  return static_cast<To>(value);
}
static_assert(sameCase<format::Order>(spmd::Order::Balanced) ==
              format::Order::Balanced);
static_assert(sameCase<format::Target>(kernels::Target::Kind::Sm90) ==
              format::Target::Sm90);
static_assert(sameCase<format::Reduction>(spmd::Reduction::Max) ==
              format::Reduction::Max);
static_assert(sameCase<format::CollectiveKind>(exec::CollectiveKind::Permute) ==
              format::CollectiveKind::Permute);

std::optional<format::ElementType> elementType(Type type) {
  using enum format::ElementType;
  if (type.isF32() || type.isF16() || type.isBF16())
    return type.isF32() ? F32 : (type.isF16() ? F16 : BF16);
  if (type.isF64())
    return F64;
  if (isa<Float8E4M3FNType>(type))
    return F8E4M3FN;
  for (auto [width, element] : {std::pair(1, Bool), std::pair(8, I8),
                                std::pair(32, I32), std::pair(64, I64)})
    if (type.isSignlessInteger(width))
      return element;
  return std::nullopt;
}

std::vector<format::Digit> digits(const spmd::Axes &axes) {
  std::vector<format::Digit> list;
  for (spmd::Digit digit : axes.digits())
    list.emplace_back(digit.stride, digit.size);
  return list;
}

class Emitter {
public:
  Emitter(func::FuncOp entry, const kernels::Target &target,
          const llvm::StringMap<std::string> &images)
      : entry(entry), target(target), images(images),
        mesh(spmd::Mesh::of(entry)), expressions(program, mesh) {}

  FailureOr<Artifact> emit(const Plan &plan,
                           ArrayRef<Requirement> requirements) {
    program.target = sameCase<format::Target>(target.kind);
    if (!target.isGpu()) {
      program.cpu_architecture = llvm::Triple(target.triple).getArchName();
      program.cpu_features = target.features;
    }

    program.flops = plan.flops();
    program.plan = plan.toText();
    emitSignature();
    for (const auto &[margin, message] : requirements)
      program.requirements.push_back(
          std::make_unique<format::RequirementT>(format::RequirementT{
              .holds = expressions.isNotNegative(margin), .message = message}));
    store(exec::workspaceBytes(entry), program.workspace_bytes,
          program.workspace_expression);
    emitKernels();
    if (failed(emitCommands(entry.front(), program.commands, /*depth=*/0)))
      return failure();

    flatbuffers::FlatBufferBuilder builder;
    builder.Finish(format::Program::Pack(builder, &program));
    std::vector<uint8_t> bytes =
        format::seal({builder.GetBufferPointer(), builder.GetSize()});
    Artifact artifact{.bytes = {bytes.begin(), bytes.end()}};
    for (const auto &size : program.sizes)
      artifact.sizes.emplace_back(size->name, size->typical);
    return artifact;
  }

private:
  /// Sets whichever of a pair of fields suits `size`.
  template <typename Constant>
  void store(Size size, Constant &constant, int32_t &expression) {
    if (size.isConstant())
      constant = static_cast<Constant>(size.fixed());
    else
      expression = static_cast<int32_t>(expressions.of(size));
  }

  /// `buffers` names a launch's buffers.
  std::unique_ptr<format::TensorMapT> tensorMap(const kernels::TensorMap &map,
                                                ArrayRef<std::string> buffers) {
    auto result = std::make_unique<format::TensorMapT>();
    result->buffer = llvm::find(buffers, map.buffer) - buffers.begin();
    result->type = *elementType(map.element);
    result->swizzle_bytes = map.swizzleBytes;
    int64_t bytes = map.element.getIntOrFloatBitWidth() / 8;
    for (auto [size, stride, box] : map.dimensions) {
      format::MapDimensionT dimension{.box = static_cast<int32_t>(box)};
      store(size, dimension.size, dimension.size_expression);
      store(stride * bytes, dimension.stride, dimension.stride_expression);
      result->dimensions.push_back(
          std::make_unique<format::MapDimensionT>(dimension));
    }
    return result;
  }

  std::unique_ptr<format::TensorT> tensor(const Twine &name, Type local,
                                          DictionaryAttr attributes) {
    auto [type, sharding] = globalTensor(mesh, local, attributes);
    auto result = std::make_unique<format::TensorT>();
    result->name = name.str();
    result->type = *elementType(type.getElementType());
    for (auto [size, dim] : llvm::zip_equal(shapeOf(type), sharding)) {
      format::DimensionT dimension{.digits = digits(dim.axes),
                                   .order = sameCase<format::Order>(dim.order)};
      store(size, dimension.size, dimension.size_expression);
      result->dimensions.push_back(
          std::make_unique<format::DimensionT>(std::move(dimension)));
    }
    return result;
  }

  void emitSignature() {
    for (spmd::MeshAxisAttr axis : mesh.axes())
      program.mesh.push_back(std::make_unique<format::AxisT>(
          format::AxisT{.name = axis.getName().str(),
                        .size = static_cast<int32_t>(axis.getSize())}));
    for (BlockArgument argument : entry.getArguments()) {
      unsigned number = argument.getArgNumber();
      if (entry.getArgAttr(number, spmd::SpmdDialect::kLayout))
        program.layout = static_cast<int32_t>(number);
      auto named = dyn_cast<NameLoc>(argument.getLoc());
      program.arguments.push_back(
          tensor(named ? named.getName().str() : "arg" + std::to_string(number),
                 argument.getType(), entry.getArgAttrDict(number)));
    }
    for (auto [number, type] : llvm::enumerate(entry.getResultTypes())) {
      program.results.push_back(tensor("result" + Twine(number), type,
                                       entry.getResultAttrDict(number)));
      if (std::optional<unsigned> alias = spmd::aliasedArgument(entry, number))
        program.results.back()->alias = static_cast<int32_t>(*alias);
    }
  }

  void emitKernels() {
    for (auto op : entry->getBlock()->getOps<kernels::Declaration>()) {
      // Its image has been built, so it has a schedule.
      std::optional kernel = kernels::ScheduledKernel::get(op, target);
      auto &record =
          *program.kernels.emplace_back(std::make_unique<format::KernelT>());
      const std::string &image = images.at(op.getSymName());
      kernels::Resources resources = kernel->resources();
      record.name = kernel->name;
      record.image.assign(image.begin(), image.end());
      record.threads = resources.threads;
      record.scratch_bytes = resources.scratchBytes;
      record.blocks_per_multiprocessor = resources.blocksPerMultiprocessor;
      for (const kernels::Parameter &parameter : kernel->parameters) {
        if (parameter.kind == kernels::Parameter::Kind::TensorMap)
          ++record.tensor_map_count;
        else
          ++(isBuffer(parameter) ? record.buffer_count : record.scalar_count);
      }
      declared[op.getSymName()] = {program.kernels.size() - 1,
                                   std::move(kernel)};
    }
  }

  static bool isBuffer(const kernels::Parameter &parameter) {
    return parameter.kind == kernels::Parameter::Kind::Input ||
           parameter.kind == kernels::Parameter::Kind::Output;
  }

  format::Buffer buffer(Value value) {
    uint32_t bytes = expressions.of(exec::bufferBytes(value.getType()));
    if (auto op = value.getDefiningOp<exec::PartOp>()) {
      format::Buffer whole = buffer(op.getSource());
      return {whole.space(), whole.index(),
              expressions.offset(whole.offset(), op.getIndex(), bytes), bytes};
    }
    if (auto op = value.getDefiningOp<exec::WorkspaceOp>())
      return {format::Space::Workspace, 0, expressions.of(op.getOffset()),
              bytes};
    uint32_t start = expressions.constant(0);
    if (auto op = value.getDefiningOp<exec::ResultOp>())
      return {format::Space::Result, static_cast<uint32_t>(op.getNumber()),
              start, bytes};
    return {format::Space::Argument, cast<BlockArgument>(value).getArgNumber(),
            start, bytes};
  }

  uint32_t scalar(OpFoldResult argument) {
    if (auto value = dyn_cast<Value>(argument))
      return expressions.of(value);
    auto constant = cast<Attribute>(argument);
    if (auto real = dyn_cast<FloatAttr>(constant))
      return expressions.constant(
          std::bit_cast<int64_t>(real.getValueAsDouble()));
    return expressions.of(toSize(constant));
  }

  /// A kernel that works in phases is launched once for each, by a loop.
  LogicalResult emitLaunch(exec::LaunchOp op, Commands &commands,
                           unsigned depth) {
    auto &[number, kernel] = declared[op.getCallee()];
    exec::LaunchSizes size(op);
    auto [counts, isNew] = counted.try_emplace({number, op.getConstants()});
    if (isNew)
      counts->second = {kernel->blockCount(size), kernel->phaseCount(size)};
    auto [blocks, phases] = counts->second;
    std::vector<kernels::TensorMap> maps = kernel->tensorMaps(size);
    if (!size.varying.empty())
      return op.emitOpError()
             << "needs '" << size.varying << "' to be a constant";
    if (target.isGpu() && blocks.typical() > kMaxBlocks)
      return op.emitError() << op.getLabel() << " needs " << blocks.typical()
                            << " blocks, but a GPU launches at most "
                            << kMaxBlocks << "; use more devices";

    format::LaunchT launch;
    launch.kernel = number;
    launch.blocks = expressions.of(blocks);
    launch.beside_collective = collectivesUnderWay > 0;
    SmallVector<std::string> buffers;
    for (const kernels::Parameter &parameter : kernel->parameters) {
      if (parameter.name == kernels::kCounters)
        launch.counters = static_cast<int32_t>(buffers.size());
      if (isBuffer(parameter)) {
        buffers.push_back(parameter.name);
        launch.buffers.push_back(buffer(cast<Value>(op.lookup(parameter))));
      } else if (parameter.name == kernels::kPhase) {
        launch.scalars.push_back(phases == 1 ? expressions.constant(0)
                                             : expressions.turn(depth));
      } else if (parameter.kind != kernels::Parameter::Kind::TensorMap) {
        launch.scalars.push_back(scalar(op.lookup(parameter)));
      }
    }
    for (const kernels::TensorMap &map : maps) {
      if (map.isAddressable() == 0)
        return op.emitOpError()
               << "gives '" << map.buffer
               << "' sizes or strides that a tensor map cannot have";
      launch.tensor_maps.push_back(tensorMap(map, buffers));
    }
    format::LoopT loop;
    loop.count = expressions.of(phases);
    format::CommandT &command = append(phases == 1 ? commands : loop.body);
    command.label = op.getLabel();
    command.action.Set(std::move(launch));
    if (phases != 1)
      append(commands).action.Set(std::move(loop));
    return success();
  }

  LogicalResult emit(exec::CollectiveOp op, format::CommandT &command) {
    format::CollectiveT collective;
    collective.kind = sameCase<format::CollectiveKind>(op.getKind());
    collective.digits = digits(mesh.resolve(op.getGroup()));
    collective.type = *elementType(getElementTypeOrSelf(op.getSource()));
    collective.source =
        std::make_unique<format::Buffer>(buffer(op.getSource()));
    collective.target =
        std::make_unique<format::Buffer>(buffer(op.getTarget()));
    collective.shift = static_cast<int32_t>(op.getShift().value_or(0));
    if (op.getTo())
      collective.receiver_digits = digits(mesh.resolve(*op.getTo()));
    if (Value counts = op.getCounts()) {
      collective.counts = std::make_unique<format::Buffer>(buffer(counts));
      collective.unit_bytes =
          *op.getUnit() * exec::elementBytes(op.getSource().getType());
    }
    collective.wraps = !op.getOpen();
    if (op.getReduction()) {
      collective.reduction = sameCase<format::Reduction>(*op.getReduction());
      collective.combine_kernel =
          static_cast<int32_t>(declared[*op.getCombine()].first);
    }
    command.label = "spmd." + stringifyCollectiveKind(op.getKind()).str();
    command.action.Set(std::move(collective));
    return success();
  }

  LogicalResult emit(exec::CopyOp op, format::CommandT &command) {
    format::CopyT copy;
    copy.source = std::make_unique<format::Buffer>(buffer(op.getSource()));
    copy.target = std::make_unique<format::Buffer>(buffer(op.getTarget()));
    command.label = op->getName().getStringRef();
    command.action.Set(std::move(copy));
    return success();
  }

  static format::CommandT &
  append(Commands &commands, format::Stream stream = format::Stream::Compute) {
    commands.push_back(std::make_unique<format::CommandT>());
    commands.back()->stream = stream;
    return *commands.back();
  }

  /// Event 2n says that collective n's source is ready, and 2n + 1 that it is
  /// over. Starts with no command between them share the first's wait, and
  /// their records come after the last: the runtime makes adjacent permutes one
  /// batch.
  LogicalResult emitStart(exec::CollectiveOp op, Commands &commands) {
    using format::Stream;
    ++collectivesUnderWay;
    uint32_t ready = 2 * *op.getEvent();
    program.event_count = std::max(program.event_count, ready + 2);
    auto isEnd = [](const std::unique_ptr<format::CommandT> &command) {
      return command->stream == Stream::Transfer && command->action.AsRecord();
    };
    auto ends =
        llvm::find_if_not(llvm::reverse(commands), isEnd) - commands.rbegin();
    if (ends == 0) {
      append(commands).action.Set(format::RecordT{.event = ready});
      append(commands, Stream::Transfer)
          .action.Set(format::WaitT{.event = ready});
    }
    LogicalResult emitted = emit(op, append(commands, Stream::Transfer));
    std::rotate(commands.end() - ends - 1, commands.end() - 1, commands.end());
    append(commands, Stream::Transfer)
        .action.Set(format::RecordT{.event = ready + 1});
    return emitted;
  }

  LogicalResult emitLoop(Region &body, uint32_t count, Commands &commands,
                         unsigned depth) {
    format::LoopT loop;
    loop.count = count;
    if (!body.empty() &&
        failed(emitCommands(body.front(), loop.body, depth + 1)))
      return failure();
    if (!loop.body.empty())
      append(commands).action.Set(std::move(loop));
    return success();
  }

  LogicalResult emitCommand(Operation *op, Commands &commands, unsigned depth) {
    if (isa<exec::WorkspaceOp, exec::ResultOp, exec::PartOp>(op))
      return success();
    if (expressions.define(op)) {
      if (expressions.depthOf(op->getResult(0)) > kMaxIndexDepth)
        return op->emitOpError()
               << "ends a chain of more than " << kMaxIndexDepth
               << " ops on a device's or a loop's index, which is the limit";
      return success();
    }
    if (op->getNumResults() > 0)
      return op->emitOpError()
             << "gives a value that an artifact cannot compute";
    if (auto start = dyn_cast<exec::CollectiveOp>(op);
        start && start.getEvent())
      return emitStart(start, commands);
    return TypeSwitch<Operation *, LogicalResult>(op)
        .Case([&](exec::LaunchOp launch) {
          return emitLaunch(launch, commands, depth);
        })
        .Case<exec::CollectiveOp, exec::CopyOp>(
            [&](auto op) { return emit(op, append(commands)); })
        .Case([&](exec::WaitOp wait) {
          --collectivesUnderWay;
          append(commands).action.Set(
              format::WaitT{.event = 2 * wait.getEvent() + 1});
          return success();
        })
        .Case([&](scf::ForOp loop) {
          return emitLoop(loop.getRegion(), expressions.enterLoop(loop, depth),
                          commands, depth);
        })
        .Case([&](scf::IfOp branch) {
          uint32_t holds = expressions.of(branch.getCondition());
          if (failed(emitLoop(branch.getThenRegion(), holds, commands, depth)))
            return failure();
          return emitLoop(branch.getElseRegion(), expressions.negation(holds),
                          commands, depth);
        })
        .Default([](Operation *op) {
          return op->emitOpError() << "is no command of an artifact";
        });
  }

  LogicalResult emitCommands(Block &block, Commands &commands, unsigned depth) {
    for (Operation &op : block.without_terminator())
      if (failed(emitCommand(&op, commands, depth)))
        return failure();
    return success();
  }

  func::FuncOp entry;
  const kernels::Target &target;
  const llvm::StringMap<std::string> &images;
  spmd::Mesh mesh;
  format::ProgramT program;
  Expressions expressions;
  int collectivesUnderWay = 0;
  /// The blocks and the phases, by kernel and constants, which layers repeat.
  DenseMap<std::pair<uint32_t, Attribute>, std::pair<Size, Size>> counted;
  llvm::StringMap<std::pair<uint32_t, std::optional<kernels::ScheduledKernel>>>
      declared;
};

} // namespace

bool isArtifactElementType(Type type) { return elementType(type).has_value(); }

std::pair<ShapedType, spmd::Sharding>
globalTensor(const spmd::Mesh &mesh, Type local, DictionaryAttr attributes) {
  NamedAttrList list(attributes);
  auto global =
      dyn_cast_or_null<TypeAttr>(list.get(spmd::SpmdDialect::kGlobalType));
  auto type = cast<ShapedType>(global ? global.getValue() : local);
  spmd::Sharding sharding = mesh.resolve(
      cast_or_null<spmd::ShardingAttr>(list.get(spmd::SpmdDialect::kSharding)),
      type);
  sharding.resize(type.getRank());
  if (Attribute dim = list.get(spmd::SpmdDialect::kBalanced))
    sharding[cast<IntegerAttr>(dim).getInt()].order = spmd::Order::Balanced;
  return {type, sharding};
}

FailureOr<Artifact> emitArtifact(func::FuncOp entry,
                                 const kernels::Target &target,
                                 const llvm::StringMap<std::string> &images,
                                 const Plan &plan,
                                 ArrayRef<Requirement> requirements) {
  return Emitter(entry, target, images).emit(plan, requirements);
}

} // namespace meshattn
