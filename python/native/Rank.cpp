#include "Rank.h"

#include <array>
#include <bit>
#include <memory_resource>
#include <numeric>
#include <string>

namespace nb = nanobind;

namespace meshattn::python {
namespace {

template <typename T, typename Convert>
std::pmr::vector<T> readIntegers(nb::handle sequence,
                                 std::pmr::memory_resource &memory,
                                 Convert convert) {
  nb::object items = nb::steal(
      PySequence_Fast(sequence.ptr(), "expected a sequence of integers"));
  if (!items)
    throw nb::python_error();
  std::pmr::vector<T> values(PySequence_Fast_GET_SIZE(items.ptr()), &memory);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = convert(PySequence_Fast_ITEMS(items.ptr())[i]);
    if (PyErr_Occurred())
      throw nb::python_error();
  }
  return values;
}

} // namespace

/// What a run's callbacks need. The runtime calls them without the GIL.
struct RankSession::Run {
  template <typename Body>
  MeshAttnStatus *callPython(const Body &body) {
    nb::gil_scoped_acquire locked;
    try {
      body();
      return nullptr;
    } catch (nb::python_error &error) {
      nb::handle raised = error.value();
      if (!failure)
        failure = nb::borrow(raised);
      nb::str text =
          nb::str("{}: {!s}").format(nb::type_name(raised.type()), raised);
      nb::bytes encoded(text.attr("encode")("utf-8", "replace"));
      return meshattnStatusCreate(MeshAttnCodeCommunication, encoded.c_str());
    }
  }

  MeshAttnStatus *issue(const MeshAttnCollective &call) {
    return callPython([&] {
      Collective copy{call, {call.members, call.members + call.memberCount}};
      if (call.sendBytes) {
        copy.sent.emplace(call.sendBytes, call.sendBytes + call.memberCount);
        copy.received.emplace(call.receiveBytes,
                              call.receiveBytes + call.memberCount);
      }
      communicate(std::move(copy));
    });
  }

  MeshAttnStatus *allocateWorkspace(uint64_t bytes, void *&address) {
    if (!allocate.is_none()) {
      MeshAttnStatus *status = callPython([&] {
        address = PyLong_AsVoidPtr(allocate(bytes).ptr());
        if (PyErr_Occurred())
          throw nb::python_error();
      });
      isOutOfMemory = status != nullptr;
      return status;
    }
    if (!onCpu)
      return meshattnStatusCreate(MeshAttnCodeInvalidArgument,
                                  "a run on a GPU must bring its workspace");
    constexpr size_t kCacheLine = 64, kMostKept = 64 << 20;
    size_t room = bytes + kCacheLine;
    Workspace &workspace = room <= kMostKept ? kept : own;
    if (workspace.bytes < room) {
      workspace.memory.reset();
      workspace.memory.reset(std::malloc(room));
      workspace.bytes = workspace.memory ? room : 0;
    }
    address = workspace.memory.get();
    if (!address)
      return meshattnStatusCreate(MeshAttnCodeOutOfMemory,
                                  ("not enough memory for a workspace of " +
                                   std::to_string(bytes) + " bytes")
                                      .c_str());
    std::align(kCacheLine, bytes, address, room);
    return nullptr;
  }

  /// A failed collective is an Error with its cause. The allocator's exception,
  /// or a KeyboardInterrupt, is raised as it is.
  [[noreturn]] void raise(const Error &error) const {
    if (!failure)
      throw error;
    nb::object raised = failure;
    if (!isOutOfMemory &&
        !PyErr_GivenExceptionMatches(failure.ptr(), PyExc_KeyboardInterrupt)) {
      raised =
          nb::module_::import_("meshattn._native").attr("Error")(error.what());
      raised.attr("__cause__") = failure;
    }
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
    throw nb::python_error();
  }

  nb::handle allocate, communicate;
  Workspace &kept;
  bool onCpu, isOutOfMemory = false;
  nb::object failure;
  Workspace own;
};

RankSession::RankSession(MeshAttnSessionOptions options)
    : callbacks{.size = sizeof callbacks,
                .context = this,
                .collective =
                    [](void *self, const MeshAttnCollective *call) {
                      return static_cast<RankSession *>(self)->current->issue(
                          *call);
                    }},
      session(withCallbacks(options)), rank(options.firstRank) {}

MeshAttnSessionOptions
RankSession::withCallbacks(MeshAttnSessionOptions options) const {
  options.localRankCount = 1;
  options.callbacks = &callbacks;
  return options;
}

RankProgram::RankProgram(RankSession &owner, std::string_view bytes)
    : artifact(bytes), owner(owner) {
  WithoutGil unlocked;
  MeshAttnProgramOptions options{.size = sizeof options,
                                 .callerWorkspace = isStaged() ? 0U : 1U};
  MeshAttnProgram *created = nullptr;
  check(meshattnProgramCreate(owner.session.handle.get(), artifact.handle.get(),
                              &options, &created));
  handle.reset(created);
}

RankProgram::~RankProgram() {
  // This waits its turn behind another thread's run.
  WithoutGil unlocked;
  handle.reset();
}

void RankProgram::run(nb::handle givenSizes, nb::handle givenShards,
                      nb::handle allocate, uintptr_t stream,
                      nb::handle communicate) {
  std::array<std::byte, 1024> room;
  std::pmr::monotonic_buffer_resource memory(room.data(), room.size());
  auto sizes = readIntegers<int64_t>(givenSizes, memory, PyLong_AsLongLong);
  auto shards = readIntegers<void *>(givenShards, memory, PyLong_AsVoidPtr);
  if (sizes.size() != artifact.info.sizeCount ||
      shards.size() != artifact.slotCount())
    throw std::invalid_argument(
        "the program takes " + std::to_string(artifact.info.sizeCount) +
        " sizes and " + std::to_string(artifact.slotCount()) + " addresses");
  for (size_t i = 0; i < sizes.size(); ++i)
    artifact.checkSize(i, sizes[i]);

  MeshAttnDeviceKind device = owner.session.device;
  RankSession::Run run{allocate, communicate, owner.kept,
                       device == MeshAttnDeviceCpu};
  MeshAttnRunOptions options{
      .size = sizeof options,
      .sizes = sizes.data(),
      .allocateWorkspace =
          [](void *run, int32_t, uint64_t bytes, void **address) {
            return static_cast<RankSession::Run *>(run)->allocateWorkspace(
                bytes, *address);
          },
      .context = &run};
  try {
    WithoutGil unlocked;
    std::lock_guard lock(owner.turn);
    owner.current = &run;
    if (device == MeshAttnDeviceCuda && stream != owner.stream) {
      auto *given = std::bit_cast<void *>(stream);
      check(meshattnSessionSetStreams(owner.session.handle.get(), &given));
      owner.stream = stream;
    }
    if (isStaged())
      runStaged(shards, sizes.data());
    else
      checkSizes(meshattnProgramRunShards(handle.get(), shards.data(),
                                          shards.size(), &options));
  } catch (const Error &error) {
    run.raise(error);
  }
}

void RankProgram::runStaged(std::span<void *const> shards,
                            const int64_t *sizes) {
  Artifact bound(artifact, nullptr, sizes);
  size_t argumentCount = bound.info.argumentCount;
  std::vector<Handle<MeshAttnBuffer, meshattnBufferDestroy>> owned;
  std::vector<MeshAttnBuffer *> buffers(shards.size());
  auto create = [&](size_t slot) {
    MeshAttnBuffer *buffer = nullptr;
    check(meshattnBufferCreate(owner.session.handle.get(), bound.tensorAt(slot),
                               &buffer));
    return owned.emplace_back(buffer).get();
  };
  // The caller's tokens are in their slots already, and must stay there.
  MeshAttnBuffer *identity = nullptr;
  if (int64_t layout = bound.info.layoutArgument; layout >= 0) {
    std::vector<int32_t> row(bound.describe(layout).shape[1]);
    std::iota(row.begin(), row.end(), 0);
    const int64_t strides[] = {0, sizeof(int32_t)};
    identity = create(layout);
    check(meshattnBufferScatter(identity, row.data(), strides));
  }
  std::vector<void *> staged(shards.size());
  for (size_t slot = 0; slot < shards.size(); ++slot) {
    buffers[slot] = create(slot);
    if (identity)
      check(meshattnBufferSetLayout(buffers[slot], identity));
    if (slot < argumentCount)
      checkSizes(meshattnBufferScatter(buffers[slot], shards[slot], nullptr));
    check(meshattnBufferGetShard(buffers[slot], owner.rank, &staged[slot]));
  }
  MeshAttnRunOptions options{.size = sizeof options, .sizes = sizes};
  checkSizes(meshattnProgramRunShards(handle.get(), staged.data(),
                                      staged.size(), &options));
  for (size_t slot = argumentCount; slot < shards.size(); ++slot)
    check(meshattnBufferGather(buffers[slot], shards[slot], nullptr));
}

} // namespace meshattn::python
