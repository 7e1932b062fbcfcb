#include "Program.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <set>
#include <span>
#include <system_error>

namespace nb = nanobind;

namespace meshattn::python {
namespace {

constexpr size_t kShardAlignment = 16;
/// Either takes some tens of milliseconds on one core, and far longer than it
/// takes to start a thread.
constexpr double kBriefFlops = 1 << 30, kBriefBytes = 1 << 24;
constexpr std::chrono::milliseconds kSignalInterval(10);

/// Where each rank's shard starts in the dense global tensor, or nothing unless
/// all of them are aligned slices of it.
std::vector<size_t> findSlices(const MeshAttnTensor *tensor,
                               const MeshAttnTensorInfo &info, int rankCount) {
  if (info.shardBytes == 0)
    return {};
  std::vector<size_t> offsets(rankCount);
  std::vector<int64_t> indices;
  size_t stride = info.elementBytes;
  bool wholeWithin = true;
  for (size_t d = info.dimensionCount; d-- > 0;) {
    if (!wholeWithin && info.shardShape[d] != 1)
      return {};
    indices.resize(info.shardShape[d]);
    for (int rank = 0; rank < rankCount; ++rank) {
      check(meshattnTensorGetIndices(tensor, rank, d, indices.data()));
      auto isGap = [](int64_t index, int64_t next) {
        return next != index + 1;
      };
      if (indices.front() < 0 ||
          std::ranges::adjacent_find(indices, isGap) != indices.end())
        return {};
      offsets[rank] += indices.front() * stride;
      if (offsets[rank] % kShardAlignment != 0)
        return {};
    }
    wholeWithin &= info.shardShape[d] == info.shape[d];
    stride *= info.shape[d];
  }
  return offsets;
}

struct ViewDeleter {
  void operator()(Py_buffer *view) const {
    PyBuffer_Release(view);
    delete view;
  }
};

} // namespace

Artifact::Artifact(std::string_view bytes) {
  MeshAttnArtifact *loaded = nullptr;
  check(meshattnArtifactLoad(bytes.data(), bytes.size(), &loaded));
  handle.reset(loaded);
  check(meshattnArtifactGetInfo(loaded, &info));
}

MeshAttnTensorInfo describe(const MeshAttnTensor *tensor) {
  MeshAttnTensorInfo info{sizeof info};
  check(meshattnTensorGetInfo(tensor, &info));
  return info;
}

Session::Session(MeshAttnDeviceKind device, int32_t rankCount)
    : device(device) {
  WithoutGil unlocked;
  MeshAttnSessionOptions options{
      .size = sizeof options, .device = device, .rankCount = rankCount};
  MeshAttnSession *created = nullptr;
  check(meshattnSessionCreate(&options, &created));
  handle.reset(created);
  MeshAttnSessionInfo info{sizeof info};
  check(meshattnSessionGetInfo(created, &info));
  bestTarget = info.bestTarget;
}

/// An array, and the buffer that stands for it in one run.
class Program::Binding {
public:
  Binding(const Slot &slot, nb::handle array, bool written) : slot(slot) {
    // NumPy has no format code for bf16, so none is asked for.
    auto filled = std::make_unique<Py_buffer>();
    if (PyObject_GetBuffer(array.ptr(), filled.get(),
                           written ? PyBUF_STRIDED : PyBUF_STRIDED_RO) != 0)
      throw nb::python_error();
    view.reset(filled.release());
    if (static_cast<uint64_t>(view->itemsize) != slot.info.elementBytes ||
        !std::ranges::equal(
            std::span(view->shape, view->ndim),
            std::span(slot.info.shape, slot.info.dimensionCount)))
      throw std::invalid_argument(std::string(slot.info.name) + " must be " +
                                  slot.info.description);
    inPlace = !slot.offsets.empty() && PyBuffer_IsContiguous(view.get(), 'C') &&
              reinterpret_cast<uintptr_t>(view->buf) % kShardAlignment == 0;
  }

  void createBuffer(MeshAttnSession *session) {
    MeshAttnBuffer *created = nullptr;
    if (inPlace) {
      std::vector<void *> shards;
      shards.reserve(slot.offsets.size());
      for (size_t offset : slot.offsets)
        shards.push_back(static_cast<char *>(view->buf) + offset);
      check(meshattnBufferWrap(session, slot.tensor, shards.data(), &created));
    } else {
      check(meshattnBufferCreate(session, slot.tensor, &created));
    }
    buffer.reset(created);
  }

  const Slot &slot;
  std::unique_ptr<Py_buffer, ViewDeleter> view;
  bool inPlace;
  Handle<MeshAttnBuffer, meshattnBufferDestroy> buffer;
};

Program::Program(const Session &session, const Artifact &artifact)
    : session(session), argumentCount(artifact.info.argumentCount) {
  WithoutGil unlocked;
  const MeshAttnArtifactInfo &info = artifact.info;
  auto bytes = static_cast<double>(info.workspaceBytes);
  for (auto tensors : {std::span(info.arguments, info.argumentCount),
                       std::span(info.results, info.resultCount)})
    for (const MeshAttnTensor *tensor : tensors) {
      slots.push_back({tensor, describe(tensor)});
      bytes += static_cast<double>(slots.back().info.shardBytes);
    }
  brief = session.device != MeshAttnDeviceEmulatedCuda &&
          info.flops < kBriefFlops && bytes * info.rankCount < kBriefBytes;

  MeshAttnProgram *created = nullptr;
  check(meshattnProgramCreate(session.handle.get(), artifact.handle.get(),
                              nullptr, &created));
  handle.reset(created);
  if (session.device != MeshAttnDeviceCpu)
    return;
  for (size_t i = 0; i < slots.size(); ++i) {
    Slot &slot = slots[i];
    if (slot.info.alias >= 0) {
      // The program overwrites that argument, so it gets a copy.
      slots[slot.info.alias].offsets.clear();
      continue;
    }
    slot.offsets = findSlices(slot.tensor, slot.info, info.rankCount);
    // Ranks may read the same slice, but not write it.
    if (i >= argumentCount &&
        std::set(slot.offsets.begin(), slot.offsets.end()).size() <
            slot.offsets.size())
      slot.offsets.clear();
  }
}

Program::~Program() {
  // This waits its turn behind another thread's run.
  WithoutGil unlocked;
  handle.reset();
}

void Program::execute(std::vector<Binding> &bindings,
                      const std::atomic<bool> &interrupted) {
  std::vector<MeshAttnBuffer *> buffers;
  for (Binding &binding : bindings) {
    if (int32_t alias = binding.slot.info.alias; alias >= 0) {
      buffers.push_back(bindings[alias].buffer.get());
      continue;
    }
    binding.createBuffer(session.handle.get());
    if (buffers.size() < argumentCount && !binding.inPlace)
      check(meshattnBufferScatter(binding.buffer.get(), binding.view->buf,
                                  binding.view->strides));
    buffers.push_back(binding.buffer.get());
    if (interrupted)
      return;
  }
  check(meshattnProgramRun(handle.get(), buffers.data(), argumentCount,
                           buffers.data() + argumentCount,
                           buffers.size() - argumentCount, nullptr));
  check(meshattnSessionSynchronize(session.handle.get()));
  for (size_t i = argumentCount; i < buffers.size() && !interrupted; ++i)
    if (const Binding &result = bindings[i]; !result.inPlace)
      check(meshattnBufferGather(buffers[i], result.view->buf,
                                 result.view->strides));
}

/// Python runs signal handlers on the calling thread, so another does the work.
void Program::executeInterruptibly(std::vector<Binding> &bindings) {
  std::atomic<bool> interrupted = false;
  std::future<void> work;
  try {
    work =
        std::async(std::launch::async, [&] { execute(bindings, interrupted); });
  } catch (const std::system_error &error) {
    throw Error(std::string("cannot start a thread: ") + error.what());
  }
  auto endsSoon = [&] {
    WithoutGil unlocked;
    return work.wait_for(kSignalInterval) == std::future_status::ready;
  };
  while (!endsSoon()) {
    if (PyErr_CheckSignals() == 0)
      continue;
    interrupted = true;
    // A cancellation that comes before the run has begun is lost.
    do
      meshattnSessionCancel(session.handle.get());
    while (!endsSoon());
    throw nb::python_error();
  }
  work.get();
}

size_t Program::run(const std::vector<nb::object> &arrays) {
  if (arrays.size() != slots.size())
    throw std::invalid_argument("each argument and result needs an array");
  std::vector<Binding> bindings;
  bindings.reserve(slots.size());
  for (size_t i = 0; i < slots.size(); ++i)
    bindings.emplace_back(slots[i], arrays[i], /*written=*/i >= argumentCount);
  if (brief) {
    WithoutGil unlocked;
    execute(bindings, /*interrupted=*/false);
  } else {
    executeInterruptibly(bindings);
  }
  return std::ranges::count(bindings, false, &Binding::inPlace);
}

} // namespace meshattn::python
