//===- CApi.cpp - The C interface -----------------------------------------===//
//
// Checks what C's types cannot, takes the session's lock, and turns exceptions
// into statuses.
//
//===----------------------------------------------------------------------===//

#include "core/Error.h"
#include "core/Program.h"
#include "xla/Handler.h"

#include <algorithm>
#include <cstring>
#include <system_error>

using namespace meshattn::runtime;
namespace format = meshattn::format;

// The C enumerators are the format's, so each side is cast to the other.
static_assert(MeshAttnTargetSm90 == static_cast<int>(format::Target::MAX));
static_assert(MeshAttnTypeF64 == static_cast<int>(format::ElementType::MAX));
static_assert(MeshAttnOrderBalanced == static_cast<int>(format::Order::MAX));
static_assert(MeshAttnReductionMax == static_cast<int>(format::Reduction::MAX));
static_assert(MeshAttnCollectivePermute ==
              static_cast<int>(format::CollectiveKind::MAX));

struct MeshAttnStatus {
  MeshAttnCode code;
  std::string message;
};

void meshattn::runtime::checkCallback(MeshAttnStatus *returned) {
  std::unique_ptr<MeshAttnStatus, void (*)(MeshAttnStatus *)> status(
      returned, meshattnStatusDestroy);
  if (status)
    throw Error(status->code, status->message);
}

struct MeshAttnArtifact {
  MeshAttnArtifact(std::shared_ptr<const Artifact> source, Sizes sizes,
                   bool isBound)
      : artifact(std::move(source)), binding(*artifact, std::move(sizes)),
        isBound(isBound), owned(binding.tensors()) {
    for (const format::Axis *axis : Items(artifact->program->mesh())) {
      axisNames.push_back(axis->name()->c_str());
      axisSizes.push_back(axis->size());
    }
    tensors.reserve(owned.size());
    for (const MeshAttnTensor &tensor : owned)
      tensors.push_back(&tensor);
  }

  std::shared_ptr<const Artifact> artifact;
  Binding binding;
  bool isBound;
  std::vector<const char *> axisNames;
  std::vector<int32_t> axisSizes;
  /// By slot.
  std::vector<MeshAttnTensor> owned;
  std::vector<const MeshAttnTensor *> tensors;
};

struct MeshAttnSession {
  std::shared_ptr<Session> session;
};

struct MeshAttnBuffer : Buffer {
  using Buffer::Buffer;
};

struct MeshAttnProgram : Program {
  using Program::Program;
  std::vector<Buffer *> buffers;
  std::string trace;
};

namespace {

/// Reporting this needs no memory. Its text fits inside a std::string.
MeshAttnStatus outOfMemory{MeshAttnCodeOutOfMemory, "out of memory"};

template <typename Body>
MeshAttnStatus *guard(const Body &body) noexcept {
  try {
    body();
    return nullptr;
  } catch (const Error &error) {
    return meshattnStatusCreate(error.code, error.what());
  } catch (const std::bad_alloc &) {
    return &outOfMemory;
  } catch (const std::system_error &error) {
    if (error.code() == std::errc::resource_unavailable_try_again)
      return meshattnStatusCreate(
          MeshAttnCodeOutOfMemory,
          "cannot start a thread; raise the limits on processes and memory, or "
          "use fewer ranks or threads");
    return meshattnStatusCreate(MeshAttnCodeInternal, error.what());
  } catch (const std::exception &error) {
    return meshattnStatusCreate(MeshAttnCodeInternal, error.what());
  } catch (...) {
    return meshattnStatusCreate(MeshAttnCodeInternal,
                                "a callback threw an exception");
  }
}

template <typename T>
T &deref(T *pointer, const char *name) {
  require(pointer != nullptr, "'", name, "' is null");
  return *pointer;
}

/// Sets `*handle` to the new object from `make`, or to null.
template <typename T, typename Make>
MeshAttnStatus *create(T **handle, const Make &make) {
  return guard([&] {
    deref(handle, "the output handle") = nullptr;
    *handle = make();
  });
}

template <typename T>
size_t sizeOf(const T &versioned) {
  require(versioned.size >= sizeof versioned.size, "a struct's 'size' is ",
          versioned.size, "; set it to the struct's sizeof");
  return versioned.size;
}

/// Fields that an older caller lacks are zero, and so must those be that only a
/// newer one has.
template <typename T>
T readStruct(const T *given) {
  T known{};
  if (!given)
    return known;
  size_t size = sizeOf(*given), common = std::min(size, sizeof known);
  std::memcpy(&known, given, common);
  const auto *bytes = reinterpret_cast<const uint8_t *>(given);
  if (std::any_of(bytes + common, bytes + size,
                  [](uint8_t byte) { return byte != 0; }))
    fail(
        MeshAttnCodeUnsupported,
        "an option is set that this runtime does not know; update the runtime");
  return known;
}

template <typename T>
void writeStruct(T *target, T value) {
  value.size = std::min(sizeOf(deref(target, "info")), sizeof value);
  std::memcpy(target, &value, value.size);
}

/// C lets an enum hold any int, which C++ may not even load.
template <typename Enum>
void checkEnum(const Enum &value, Enum last, const char *what) {
  int32_t number = 0;
  static_assert(sizeof value == sizeof number);
  std::memcpy(&number, &value, sizeof number);
  require(number >= 0 && number <= static_cast<int32_t>(last), "unknown ", what,
          " ", number);
}

class CallerCommunicator : public Communicator {
public:
  explicit CallerCommunicator(const MeshAttnCommunicatorCallbacks *given)
      : callbacks(readStruct(given)) {
    require(callbacks.collective != nullptr,
            "the 'collective' callback is null");
  }

  const char *name() const override { return "caller"; }

  void issue(const MeshAttnCollective &collective, const format::Collective &,
             const Kernel *) override {
    checkCallback(callbacks.collective(callbacks.context, &collective));
  }

  void interrupt() override {
    if (callbacks.interrupt)
      callbacks.interrupt(callbacks.context);
  }

private:
  MeshAttnCommunicatorCallbacks callbacks;
};

MeshAttnArtifact *loadArtifact(std::vector<uint8_t> bytes) {
  auto artifact = std::make_shared<Artifact>(std::move(bytes));
  auto handle = std::make_unique<MeshAttnArtifact>(
      artifact, artifact->typicalSizes, /*isBound=*/false);
  // One rank's schedule shows every bad range that does not depend on the rank.
  Schedule first(handle->binding, 0, kMaxSteps);
  return handle.release();
}

void checkIsFixed(const Dimension &items) {
  require(!items.balanced, "a balanced dimension has no fixed indices; its "
                           "slots are contiguous, and a run's layout gives "
                           "the token in each");
}

void writeIndices(const Dimension &items, int rank, int64_t *indices) {
  for (int64_t item = 0; item < items.local; ++item) {
    int64_t index = items.globalIndex(rank, item);
    indices[item] = index < items.size ? index : -1;
  }
}

MeshAttnRunOptions readRunOptions(const MeshAttnRunOptions *given) {
  MeshAttnRunOptions options = readStruct(given);
  constexpr uint64_t kKnownFlags =
      MeshAttnRunTime | MeshAttnRunTrace | MeshAttnRunPoison;
  require((options.flags & ~kKnownFlags) == 0, "unknown run flags ",
          options.flags & ~kKnownFlags);
  return options;
}

template <typename Body>
MeshAttnStatus *withSession(MeshAttnSession *handle, const Body &body) {
  return guard([&] {
    Session &session = *deref(handle, "session").session;
    auto lock = session.lock();
    body(session);
  });
}

template <typename Body>
MeshAttnStatus *withProgram(MeshAttnProgram *program, const Body &body) {
  return guard([&] {
    auto lock = deref(program, "program").session->lock();
    body();
  });
}

} // namespace

MeshAttnStatus *meshattnStatusCreate(MeshAttnCode code, const char *message) {
  try {
    return new MeshAttnStatus{code == MeshAttnCodeOk ? MeshAttnCodeInternal
                                                     : code,
                              message ? message : ""};
  } catch (const std::bad_alloc &) {
    return &outOfMemory;
  }
}

MeshAttnCode meshattnStatusGetCode(const MeshAttnStatus *status) {
  return status ? status->code : MeshAttnCodeOk;
}

const char *meshattnStatusGetMessage(const MeshAttnStatus *status) {
  return status ? status->message.c_str() : "";
}

void meshattnStatusDestroy(MeshAttnStatus *status) {
  if (status != &outOfMemory)
    delete status;
}

MeshAttnStatus *meshattnArtifactLoad(const void *bytes, size_t size,
                                     MeshAttnArtifact **artifact) {
  return create(artifact, [&] {
    require(bytes || size == 0, "'bytes' is null");
    const auto *first = static_cast<const uint8_t *>(bytes);
    return loadArtifact({first, first + size});
  });
}

MeshAttnStatus *meshattnArtifactLoadFile(const char *path,
                                         MeshAttnArtifact **artifact) {
  return create(artifact, [&] {
    deref(path, "path");
    try {
      return loadArtifact(Artifact::readFile(path));
    } catch (const Error &error) {
      fail(error.code, path, ": ", error.what());
    }
  });
}

MeshAttnStatus *meshattnArtifactGetInfo(const MeshAttnArtifact *handle,
                                        MeshAttnArtifactInfo *info) {
  return guard([&] {
    const Artifact &artifact = *deref(handle, "artifact").artifact;
    const format::Program &program = *artifact.program;
    writeStruct(info,
                {.target = static_cast<MeshAttnTarget>(program.target()),
                 .rankCount = artifact.rankCount,
                 .axisCount = handle->axisNames.size(),
                 .axisNames = handle->axisNames.data(),
                 .axisSizes = handle->axisSizes.data(),
                 .argumentCount = artifact.arguments.size(),
                 .arguments = handle->tensors.data(),
                 .resultCount = artifact.results.size(),
                 .results = handle->tensors.data() + artifact.arguments.size(),
                 .workspaceBytes = handle->binding.workspaceBytes(),
                 .flops = program.flops(),
                 .plan = flatbuffers::GetCstring(program.plan()),
                 .sizeCount = artifact.sizeNames.size(),
                 .sizeNames = artifact.sizeNames.data(),
                 .sizes = handle->binding.sizes.data(),
                 .layoutArgument = program.layout()});
  });
}

MeshAttnStatus *meshattnArtifactBind(const MeshAttnArtifact *handle,
                                     const int64_t *const *shapes,
                                     const int64_t *sizes,
                                     MeshAttnArtifact **bound) {
  return create(bound, [&] {
    const Artifact &artifact = *deref(handle, "artifact").artifact;
    return new MeshAttnArtifact(
        handle->artifact,
        inferSizes(artifact, {shapes, shapes ? artifact.arguments.size() : 0},
                   sizes),
        /*isBound=*/true);
  });
}

void meshattnArtifactDestroy(MeshAttnArtifact *artifact) { delete artifact; }

MeshAttnStatus *meshattnTensorGetInfo(const MeshAttnTensor *tensor,
                                      MeshAttnTensorInfo *info) {
  return guard([&] {
    const Layout &layout = deref(tensor, "tensor").layout;
    writeStruct(info, {.name = tensor->name.c_str(),
                       .type = layout.type,
                       .alias = tensor->alias,
                       .dimensionCount = tensor->shape.size(),
                       .shape = tensor->shape.data(),
                       .shardShape = tensor->shardShape.data(),
                       .orders = tensor->orders,
                       .elementBytes = elementBytes(layout.type),
                       .shardBytes = layout.shardBytes(),
                       .description = tensor->description.c_str(),
                       .dimensionNames = tensor->dimensionNames});
  });
}

MeshAttnStatus *meshattnTensorGetIndices(const MeshAttnTensor *tensor,
                                         int32_t rank, size_t dimension,
                                         int64_t *indices) {
  return guard([&] {
    const Layout &layout = deref(tensor, "tensor").layout;
    require(rank >= 0 && rank < layout.rankCount, "rank ", rank,
            " is not among ", layout.rankCount);
    require(dimension < layout.dimensions.size(), "dimension ", dimension,
            " is not among ", layout.dimensions.size());
    const Dimension &items = layout.dimensions[dimension];
    checkIsFixed(items);
    require(indices || items.local == 0, "'indices' is null");
    writeIndices(items, rank, indices);
  });
}

MeshAttnStatus *meshattnOrderGetIndices(MeshAttnOrder order, int64_t size,
                                        int32_t pieceCount, int32_t piece,
                                        int64_t *count, int64_t *indices) {
  return guard([&] {
    checkEnum(order, MeshAttnOrderBalanced, "token order");
    require(size >= 0, "the size is ", size);
    checkLimit(size, kMaxTensorBytes, "items");
    require(piece >= 0 && piece < pieceCount, "piece ", piece, " is not among ",
            pieceCount);
    Digits digits;
    digits.append(1, pieceCount);
    Dimension items(size, digits, order);
    checkIsFixed(items);
    deref(count, "count") = items.local;
    if (indices)
      writeIndices(items, piece, indices);
  });
}

MeshAttnStatus *meshattnDigitsGetGroups(const MeshAttnDigit *given,
                                        size_t digitCount, int32_t rankCount,
                                        int32_t *ranks) {
  return guard([&] {
    require(ranks && (given || digitCount == 0), "an array is null");
    require(rankCount > 0, "there are ", rankCount, " ranks");
    Digits digits;
    for (auto [stride, size] : std::span(given, digitCount)) {
      require(digits.admits(stride, size, rankCount), "the digit of stride ",
              stride, " and size ", size, " does not divide ", rankCount,
              " ranks, or overlaps another");
      digits.append(stride, size);
    }
    for (int rank = 0; rank < rankCount; ++rank)
      if (digits.valueAt(rank) == 0)
        for (int member = 0; member < digits.count(); ++member)
          *ranks++ = digits.withValue(rank, member);
  });
}

MeshAttnStatus *meshattnSessionCreate(const MeshAttnSessionOptions *given,
                                      MeshAttnSession **session) {
  return create(session, [&] {
    MeshAttnSessionOptions options = readStruct(given);
    checkEnum(options.device, MeshAttnDeviceEmulatedCuda, "device kind");
    checkEnum(options.communicator, MeshAttnCommunicatorMpi,
              "communicator kind");
    auto callers = options.callbacks
                       ? std::make_unique<CallerCommunicator>(options.callbacks)
                       : nullptr;
    return new MeshAttnSession{
        std::make_shared<Session>(options, std::move(callers))};
  });
}

MeshAttnStatus *meshattnSessionGetInfo(const MeshAttnSession *handle,
                                       MeshAttnSessionInfo *info) {
  return guard([&] {
    const Session &session = *deref(handle, "session").session;
    writeStruct(info,
                {.communicator = session.communicatorKind(),
                 .localRankCount = static_cast<int32_t>(session.ranks().size()),
                 .communicatorName = session.communicator().name(),
                 .deviceName = session.ranks().front().device->name().c_str(),
                 .firstRank = session.ranks().front().number,
                 .bestTarget = static_cast<MeshAttnTarget>(
                     session.ranks().front().device->bestTarget())});
  });
}

MeshAttnStatus *meshattnSessionSetStreams(MeshAttnSession *handle,
                                          void *const *streams) {
  return withSession(handle, [&](Session &session) {
    constexpr uintptr_t kPerThreadStream = 0x2;
    size_t count = session.ranks().size();
    if (streams && count > 1)
      for (size_t i = 0; i < count; ++i)
        require(reinterpret_cast<uintptr_t>(streams[i]) != kPerThreadStream,
                "CU_STREAM_PER_THREAD names another stream on each thread, and "
                "each of the session's ",
                count,
                " ranks has its own thread; pass streams that you created");
    for (size_t i = 0; i < count; ++i)
      session.ranks()[i].streams[kCompute]->redirect(
          streams ? std::optional(streams[i]) : std::nullopt);
  });
}

MeshAttnStatus *meshattnSessionSynchronize(MeshAttnSession *handle) {
  return withSession(handle, [](Session &session) { session.synchronize(); });
}

void meshattnSessionCancel(MeshAttnSession *handle) {
  if (handle)
    handle->session->cancel();
}

MeshAttnStatus *meshattnSessionGetBytesSent(MeshAttnSession *handle,
                                            int32_t rank, uint64_t *bytes) {
  return withSession(handle, [&](Session &session) {
    deref(bytes, "bytes") = session.bytesSent[session.localIndex(rank)];
  });
}

MeshAttnStatus *meshattnSessionCheckMemory(MeshAttnSession *handle,
                                           uint64_t bytesPerRank,
                                           uint64_t hostBytes) {
  return withSession(handle, [&](Session &session) {
    session.checkMemory(bytesPerRank, hostBytes);
  });
}

void meshattnSessionDestroy(MeshAttnSession *session) { delete session; }

MeshAttnStatus *meshattnBufferCreate(MeshAttnSession *session,
                                     const MeshAttnTensor *tensor,
                                     MeshAttnBuffer **buffer) {
  return create(buffer, [&] {
    return new MeshAttnBuffer(deref(session, "session").session,
                              deref(tensor, "tensor"), nullptr);
  });
}

MeshAttnStatus *meshattnBufferWrap(MeshAttnSession *session,
                                   const MeshAttnTensor *tensor,
                                   void *const *shards,
                                   MeshAttnBuffer **buffer) {
  return create(buffer, [&] {
    return new MeshAttnBuffer(deref(session, "session").session,
                              deref(tensor, "tensor"),
                              &deref(shards, "shards"));
  });
}

MeshAttnStatus *meshattnBufferGetShard(const MeshAttnBuffer *buffer,
                                       int32_t rank, void **shard) {
  return guard([&] {
    size_t index = deref(buffer, "buffer").session->localIndex(rank);
    deref(shard, "shard") = buffer->shards[index];
  });
}

MeshAttnStatus *meshattnBufferSetLayout(MeshAttnBuffer *buffer,
                                        const MeshAttnBuffer *layout) {
  return guard(
      [&] { deref(buffer, "buffer").setLayout(deref(layout, "layout")); });
}

MeshAttnStatus *meshattnBufferFill(MeshAttnBuffer *buffer, uint8_t byte) {
  return guard([&] { deref(buffer, "buffer").fill(byte); });
}

MeshAttnStatus *meshattnBufferCopyWithin(MeshAttnBuffer *buffer,
                                         const int64_t *from, const int64_t *to,
                                         const int64_t *extents) {
  return guard([&] {
    require(from && to && extents, "'from', 'to' or 'extents' is null");
    deref(buffer, "buffer").copyWithin(from, to, extents);
  });
}

MeshAttnStatus *meshattnBufferScatter(MeshAttnBuffer *buffer, const void *host,
                                      const int64_t *byteStrides) {
  return guard([&] { deref(buffer, "buffer").scatter(host, byteStrides); });
}

MeshAttnStatus *meshattnBufferGather(MeshAttnBuffer *buffer, void *host,
                                     const int64_t *byteStrides) {
  return guard([&] { deref(buffer, "buffer").gather(host, byteStrides); });
}

MeshAttnStatus *meshattnBufferScatterFrom(MeshAttnBuffer *buffer,
                                          MeshAttnReader read, void *context,
                                          const int64_t *byteStrides) {
  return guard([&] {
    require(read != nullptr, "'read' is null");
    deref(buffer, "buffer")
        .scatter(
            [&](int64_t offset, int64_t bytes, void *target) {
              checkCallback(read(context, offset, bytes, target));
            },
            byteStrides);
  });
}

MeshAttnStatus *meshattnBufferGatherTo(MeshAttnBuffer *buffer, int32_t root,
                                       void *host, const int64_t *byteStrides) {
  return guard(
      [&] { deref(buffer, "buffer").gatherTo(root, host, byteStrides); });
}

void meshattnBufferDestroy(MeshAttnBuffer *buffer) { delete buffer; }

MeshAttnStatus *meshattnProgramCreate(MeshAttnSession *handle,
                                      const MeshAttnArtifact *artifact,
                                      const MeshAttnProgramOptions *options,
                                      MeshAttnProgram **program) {
  return create(program, [&] {
    const std::shared_ptr<Session> &session = deref(handle, "session").session;
    auto lock = session->lock();
    const MeshAttnArtifact &source = deref(artifact, "artifact");
    return new MeshAttnProgram(session, source.artifact,
                               source.isBound ? &source.binding.sizes : nullptr,
                               readStruct(options).callerWorkspace != 0);
  });
}

MeshAttnStatus *
meshattnProgramRun(MeshAttnProgram *program, MeshAttnBuffer *const *arguments,
                   size_t argumentCount, MeshAttnBuffer *const *results,
                   size_t resultCount, const MeshAttnRunOptions *given) {
  return withProgram(program, [&] {
    const Artifact &artifact = *program->artifact;
    require(argumentCount == artifact.arguments.size() &&
                resultCount == artifact.results.size(),
            "the program has ", artifact.arguments.size(), " arguments and ",
            artifact.results.size(), " results, but was given ", argumentCount,
            " and ", resultCount);
    require((arguments || argumentCount == 0) && (results || resultCount == 0),
            "an array of buffers is null");
    program->buffers.assign(arguments, arguments + argumentCount);
    program->buffers.insert(program->buffers.end(), results,
                            results + resultCount);
    program->run(program->buffers, readRunOptions(given));
  });
}

MeshAttnStatus *meshattnProgramRunShards(MeshAttnProgram *program,
                                         void *const *shards, size_t shardCount,
                                         const MeshAttnRunOptions *given) {
  return withProgram(program, [&] {
    require(shards || shardCount == 0, "'shards' is null");
    program->runShards({shards, shardCount}, readRunOptions(given));
  });
}

MeshAttnStatus *meshattnProgramGetSeconds(MeshAttnProgram *program,
                                          double *seconds) {
  return withProgram(program, [&] {
    deref(seconds, "seconds") =
        program->finishedProfile(MeshAttnRunTime).seconds();
  });
}

MeshAttnStatus *meshattnProgramGetTrace(MeshAttnProgram *program,
                                        const char **json) {
  return withProgram(program, [&] {
    program->trace =
        program->finishedProfile(MeshAttnRunTrace).trace(program->binding());
    deref(json, "json") = program->trace.c_str();
  });
}

void meshattnProgramDestroy(MeshAttnProgram *program) {
  if (!program)
    return;
  // The program may hold the last reference to the session, and so to its lock.
  std::shared_ptr<Session> session = program->session;
  auto lock = session->lock();
  delete program;
}

MeshAttnStatus *meshattnXlaRegisterStep(const char *name,
                                        const MeshAttnArtifact *artifact) {
  return guard([&] {
    registerStep(&deref(name, "name"), deref(artifact, "artifact").artifact);
  });
}

MeshAttnStatus *meshattnXlaReleaseStep(const char *name) {
  return guard([&] { releaseStep(&deref(name, "name")); });
}

MeshAttnStatus *meshattnXlaGetHandler(MeshAttnDeviceKind device,
                                      void **handler) {
  return create(handler, [&] {
    checkEnum(device, MeshAttnDeviceEmulatedCuda, "kind of device");
    return reinterpret_cast<void *>(xlaHandlerFor(device));
  });
}
