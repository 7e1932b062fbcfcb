#include "xla/Handler.h"

#include "core/Error.h"
#include "core/Program.h"

#include <algorithm>
#include <cstring>
#include <map>

namespace meshattn::runtime {
namespace {

/// A map for many threads, whose entries are made once and never removed.
/// Making one holds up only those who want the same: loading code on a GPU can
/// wait for a collective, and so for another GPU's thread.
template <typename Key, typename Value>
class Memo {
public:
  template <typename Make>
  Value &get(const Key &key, const Make &make) {
    std::unique_lock whole(mutex);
    Entry &entry = entries[key];
    whole.unlock();
    std::lock_guard lock(entry.mutex);
    if (!entry.value)
      entry.value = make();
    return *entry.value;
  }

private:
  struct Entry {
    std::mutex mutex;
    std::optional<Value> value;
  };
  std::mutex mutex;
  std::map<Key, Entry> entries;
};

/// Where a session runs. It plays any rank, so that a GPU's code can be loaded
/// before its rank is known. On the CPU each rank is a device.
struct Place {
  MeshAttnDeviceKind device;
  int32_t ordinal, rankCount;
  auto operator<=>(const Place &) const = default;
};

struct LocalStep {
  std::shared_ptr<const Artifact> artifact;
  /// If not, every device plays rank 0.
  bool readsRank = false;
  /// By place and rank.
  Memo<std::pair<Place, int32_t>, std::shared_ptr<Program>> programs;
};

/// One call in one of XLA's executables, where a device keeps its rank.
struct Site {
  Site(std::shared_ptr<LocalStep> source, const int64_t *sizes)
      : step(std::move(source)),
        binding(*step->artifact, inferSizes(*step->artifact, {}, sizes)),
        tensors(binding.tensors()) {}

  std::shared_ptr<LocalStep> step;
  Binding binding;
  /// By slot.
  std::vector<MeshAttnTensor> tensors;
  Memo<int32_t, int32_t> ranksByOrdinal;
};

struct Registry {
  /// It is never destroyed, as XLA's threads may outlive static objects.
  static Registry &get() {
    static auto *registry = new Registry;
    return *registry;
  }

  std::shared_ptr<LocalStep> find(const std::string &name) {
    std::lock_guard lock(mutex);
    auto found = steps.find(name);
    require(found != steps.end(), "no step '", name,
            "' is registered; trace the function in this process");
    return found->second;
  }

  std::mutex mutex;
  /// An entry for each registration. Those of one name have the same step.
  std::multimap<std::string, std::shared_ptr<LocalStep>> steps;
  Memo<Place, std::shared_ptr<Session>> sessions;
  /// Each copy of XLA in the process has its own number for `Site`.
  Memo<const xla::Api *, int64_t> siteTypes;
};

bool holdsCollective(Commands commands) {
  return std::any_of(commands.begin(), commands.end(), [](const auto *command) {
    const format::Loop *loop = command->action_as_Loop();
    return loop ? holdsCollective(Commands(loop->body()))
                : command->action_as_Collective() != nullptr;
  });
}

/// A session of one rank among several must have some communicator.
struct NoCommunicator : Communicator {
  const char *name() const override { return "XLA"; }
  void issue(const MeshAttnCollective &, const format::Collective &,
             const Kernel *) override {
    fail(MeshAttnCodeInternal, "a local step has a collective");
  }
  void interrupt() override {}
};

std::shared_ptr<Session> sessionAt(const Place &place) {
  return Registry::get().sessions.get(place, [&] {
    return std::make_shared<Session>(
        MeshAttnSessionOptions{.size = sizeof(MeshAttnSessionOptions),
                               .device = place.device,
                               .rankCount = place.rankCount,
                               .localRankCount = 1,
                               .deviceOrdinals = &place.ordinal},
        std::make_unique<NoCommunicator>());
  });
}

/// The first at a place loads the step's code, and the other ranks' share it.
Program &programAt(LocalStep &step, const Place &place, int32_t rank) {
  return *step.programs.get({place, rank}, [&] {
    std::shared_ptr<Session> session = sessionAt(place);
    auto lock = session->lock();
    std::shared_ptr<Program> program(
        new Program(session, step.artifact, /*sizes=*/nullptr,
                    /*callerWorkspace=*/true, rank),
        [session](Program *ended) {
          auto held = session->lock();
          delete ended;
        });
    // Unloading would have to wait for XLA's stream. Shapes share kernels.
    if (session->isAsynchronous())
      program->pin();
    return program;
  });
}

void checkBuffer(const xla::Buffer &buffer, const MeshAttnTensor &tensor) {
  using enum xla::DataType;
  // In the order of MeshAttnType.
  constexpr std::array kTypes = {F32, F16, BF16,     S32, Pred,
                                 S8,  S64, F8E4M3FN, F64};
  static_assert(kTypes.size() ==
                static_cast<size_t>(format::ElementType::MAX) + 1);
  require(buffer.type == kTypes[tensor.layout.type] &&
              std::ranges::equal(std::span(buffer.shape, buffer.rank),
                                 tensor.shardShape),
          "the step's ", tensor.name, " must be a shard of ",
          tensor.description, ", but has another type or shape");
}

class Call {
public:
  Call(const xla::CallFrame &frame, MeshAttnDeviceKind device)
      : frame(frame), api(*frame.api), device(device) {}

  void instantiate() {
    std::unique_ptr<Site> site = readAttributes();
    xla::StateArgs args = stateArgs(site.get());
    check(api.setState(&args), "keep a call's state");
    std::ignore = site.release();
  }

  /// XLA calls this on GPUs only, before every execution. The operands have no
  /// values yet.
  void initialize() const {
    LocalStep &step = *findSite().step;
    if (device != MeshAttnDeviceCpu)
      programAt(step, findGpu(step), 0);
  }

  void execute() const {
    Site &site = findSite();
    LocalStep &step = *site.step;
    checkBuffers(site);
    int32_t rank = step.readsRank ? rankAt(site) : 0;
    run(site.binding,
        programAt(step,
                  device == MeshAttnDeviceCpu
                      ? Place{device, rank, step.artifact->rankCount}
                      : findGpu(step),
                  rank));
  }

private:
  /// `purpose` completes "failed to".
  void check(xla::Error *error, const char *purpose) const {
    if (!error)
      return;
    xla::MessageArgs message{{sizeof message}, error};
    api.getMessage(&message);
    std::string text = message.message;
    xla::DestroyArgs destroy{{sizeof destroy}, error};
    api.destroyError(&destroy);
    fail(MeshAttnCodeInternal, "XLA failed to ", purpose, ": ", text);
  }

  std::unique_ptr<Site> readAttributes() const {
    const xla::Attributes &attributes = frame.attributes;
    auto text = [](const void *value) {
      const auto *span = static_cast<const xla::Span *>(value);
      return std::string(span->data, span->size);
    };
    constexpr const char *kRule =
        "a call takes the string attribute 'step' and, if that has named "
        "sizes, the int64 array 'sizes'";
    std::shared_ptr<LocalStep> step;
    std::span<const int64_t> sizes;
    for (int64_t i = 0; i < attributes.count; ++i) {
      std::string name = text(attributes.names[i]);
      if (name == "step" && attributes.types[i] == xla::AttrType::String) {
        step = Registry::get().find(text(attributes.values[i]));
        continue;
      }
      const auto *array = static_cast<const xla::Array *>(attributes.values[i]);
      require(name == "sizes" && attributes.types[i] == xla::AttrType::Array &&
                  array->type == xla::DataType::S64,
              kRule);
      sizes = {static_cast<const int64_t *>(array->data), array->size};
    }
    require(step != nullptr, kRule);
    size_t count = step->artifact->sizeNames.size();
    require(sizes.size() == count, "the step has ", count,
            " named sizes, but the attribute 'sizes' has ", sizes.size());
    return std::make_unique<Site>(std::move(step), sizes.data());
  }

  xla::StateArgs stateArgs(Site *site) const {
    int64_t &type = Registry::get().siteTypes.get(&api, [&] {
      static constexpr const char *kName = "meshattn.site";
      static constexpr xla::TypeInfo kInfo{
          {sizeof kInfo}, [](void *site) { delete static_cast<Site *>(site); }};
      int64_t given = 0;
      xla::TypeArgs args{
          {sizeof args}, {kName, std::strlen(kName)}, &given, &kInfo};
      check(api.registerType(&args), "register a type");
      return given;
    });
    return {{sizeof(xla::StateArgs)},
            frame.context,
            xla::Stage::Instantiate,
            &type,
            site};
  }

  Site &findSite() const {
    xla::StateArgs args = stateArgs(nullptr);
    check(api.getState(&args), "find a call's state");
    return *static_cast<Site *>(args.state);
  }

  Place findGpu(const LocalStep &step) const {
    xla::OrdinalArgs args{{sizeof args}, frame.context};
    check(api.getOrdinal(&args), "name its GPU");
    return {device, args.ordinal, step.artifact->rankCount};
  }

  /// Puts the session's work on XLA's stream. The caller holds its lock.
  Stream &useStream(const Session &session) const {
    xla::StreamArgs args{{sizeof args}, frame.context};
    check(api.getStream(&args), "give its stream");
    std::span ranks = session.ranks();
    Stream &stream = *ranks.front().streams[kCompute];
    stream.redirect(args.stream);
    return stream;
  }

  const xla::Buffer &operand(size_t i) const {
    return *frame.operands.items[i];
  }
  const xla::Buffer &result(size_t i) const { return *frame.results.items[i]; }

  void checkBuffers(const Site &site) const {
    size_t count = site.step->artifact->arguments.size();
    std::span arguments = std::span(site.tensors).first(count),
              results = std::span(site.tensors).subspan(count);
    require(frame.operands.count == std::ssize(arguments) + 1 &&
                frame.results.count == std::ssize(results) + 1,
            "the step takes the rank and ", arguments.size(),
            " inputs, and gives ", results.size(),
            " outputs and the workspace, but the call has ",
            frame.operands.count, " operands and ", frame.results.count,
            " results");
    require(operand(0).type == xla::DataType::S32 && operand(0).rank == 0,
            "the first operand must be the rank, an int32 scalar");
    for (size_t i = 0; i < arguments.size(); ++i)
      checkBuffer(operand(1 + i), arguments[i]);
    for (size_t i = 0; i < results.size(); ++i) {
      checkBuffer(result(i), results[i]);
      int alias = results[i].alias;
      require(alias < 0 || results[i].layout.shardBytes() == 0 ||
                  result(i).data == operand(1 + alias).data,
              "result ", i, " must alias operand ", 1 + alias);
    }
    const xla::Buffer &workspace = result(results.size());
    uint64_t bytes = site.binding.workspaceBytes();
    require(workspace.type == xla::DataType::U8 && workspace.rank == 1 &&
                std::cmp_greater_equal(workspace.shape[0], bytes),
            "the last result must be the workspace, ", bytes, " of uint8");
  }

  /// XLA tells a call neither its place in the mesh nor its executable's
  /// devices, so a GPU's first run reads it back, as XLA reads a branch's
  /// index.
  int32_t rankAt(Site &site) const {
    int32_t rank = 0;
    auto read = [&](const void *host) {
      std::memcpy(&rank, host, sizeof rank);
    };
    if (device == MeshAttnDeviceCpu) {
      read(operand(0).data);
    } else {
      Place place = findGpu(*site.step);
      rank = site.ranksByOrdinal.get(place.ordinal, [&] {
        std::shared_ptr<Session> session = sessionAt(place);
        auto lock = session->lock();
        useStream(*session).download(operand(0).data, sizeof rank, read);
        return rank;
      });
    }
    int count = site.step->artifact->rankCount;
    require(rank >= 0 && rank < count, "rank ", rank, " is not among ", count);
    return rank;
  }

  void run(const Binding &binding, Program &program) const {
    const Artifact &artifact = *program.artifact;
    size_t argumentCount = artifact.arguments.size();

    std::vector<void *> shards(artifact.workspaceSlot());
    for (size_t slot = 0; slot < shards.size(); ++slot) {
      const xla::Buffer &given = slot < argumentCount
                                     ? operand(1 + slot)
                                     : result(slot - argumentCount);
      // XLA gives an empty buffer any address.
      shards[slot] = binding.slotBytes[slot] > 0 ? given.data : nullptr;
    }
    void *workspace = binding.workspaceBytes() > 0
                          ? result(artifact.results.size()).data
                          : nullptr;
    auto lock = program.session->lock();
    if (device != MeshAttnDeviceCpu)
      useStream(*program.session);
    program.runShards(shards, {.size = sizeof(MeshAttnRunOptions),
                               .workspaces = &workspace,
                               .workspaceBytes = binding.workspaceBytes(),
                               .sizes = binding.sizes.data()});
    // The work uses nothing that the program's end would free.
    program.session->markIdle();
  }

  const xla::CallFrame &frame;
  const xla::Api &api;
  MeshAttnDeviceKind device;
};

xla::Code toXla(MeshAttnCode code) {
  switch (code) {
  case MeshAttnCodeInvalidArgument:
  case MeshAttnCodeInvalidArtifact:
    return xla::Code::InvalidArgument;
  case MeshAttnCodeUnsupported:
    return xla::Code::Unimplemented;
  case MeshAttnCodeUnavailable:
    return xla::Code::Unavailable;
  case MeshAttnCodeOutOfMemory:
    return xla::Code::ResourceExhausted;
  default:
    return xla::Code::Internal;
  }
}

template <MeshAttnDeviceKind Kind>
xla::Error *handle(xla::CallFrame *frame) noexcept {
  if (xla::Extension *extension = frame->header.extension;
      extension && extension->type == xla::ExtensionType::Metadata) {
    xla::Metadata &metadata =
        *reinterpret_cast<xla::MetadataExtension *>(extension)->metadata;
    metadata.version = {{sizeof(xla::Version)}, xla::kApiMajor, xla::kApiMinor};
    // Not fit for command buffers: the rank cannot be read while one is traced.
    metadata.traits = 0;
    return nullptr;
  }
  auto refuse = [&](xla::Code code, const char *message) {
    xla::ErrorArgs args{{sizeof args}, message, code};
    return frame->api->createError(&args);
  };
  try {
    if (frame->stage == xla::Stage::Instantiate)
      Call(*frame, Kind).instantiate();
    else if (frame->stage == xla::Stage::Initialize)
      Call(*frame, Kind).initialize();
    else if (frame->stage == xla::Stage::Execute)
      Call(*frame, Kind).execute();
    return nullptr;
  } catch (const Error &error) {
    return refuse(toXla(error.code), error.what());
  } catch (const std::bad_alloc &) {
    return refuse(xla::Code::ResourceExhausted, "out of memory");
  } catch (const std::exception &error) {
    return refuse(xla::Code::Internal, error.what());
  }
}

} // namespace

void registerStep(const std::string &name,
                  const std::shared_ptr<const Artifact> &artifact) {
  require(!holdsCollective(Commands(artifact->program->commands())), "step '",
          name, "' has a collective; export the program as steps");

  auto step = std::make_shared<LocalStep>(artifact);
  for (const format::Expression *each : Items(artifact->program->expressions()))
    step->readsRank |= each->op() == format::Operator::Rank;
  Registry &registry = Registry::get();
  std::lock_guard lock(registry.mutex);
  if (auto found = registry.steps.find(name); found != registry.steps.end())
    step = found->second;
  require(step->artifact->checksum() == artifact->checksum(),
          "another step is already named '", name, "'");
  registry.steps.emplace(name, step);
}

void releaseStep(const std::string &name) {
  Registry &registry = Registry::get();
  // It ends outside the registry's lock, as that takes its sessions'.
  std::shared_ptr<LocalStep> step = registry.find(name);
  std::lock_guard lock(registry.mutex);
  if (auto found = registry.steps.find(name); found != registry.steps.end())
    registry.steps.erase(found);
}

xla::Handler *xlaHandlerFor(MeshAttnDeviceKind device) {
  constexpr std::array kHandlers = {handle<MeshAttnDeviceCpu>,
                                    handle<MeshAttnDeviceCuda>,
                                    handle<MeshAttnDeviceEmulatedCuda>};
  return kHandlers[device];
}

} // namespace meshattn::runtime
