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
using View = std::unique_ptr<Py_buffer, ViewDeleter>;

View viewOf(nb::handle array, bool written, std::span<const int64_t> shape,
            uint64_t elementBytes) {
  // NumPy has no format code for bf16, so none is asked for.
  auto filled = std::make_unique<Py_buffer>();
  if (PyObject_GetBuffer(array.ptr(), filled.get(),
                         written ? PyBUF_STRIDED : PyBUF_STRIDED_RO) != 0)
    throw nb::python_error();
  View view(filled.release());
  if (static_cast<uint64_t>(view->itemsize) != elementBytes ||
      !std::ranges::equal(std::span(view->shape, view->ndim), shape))
    throw std::invalid_argument("an array lacks its tensor's shape or type");
  return view;
}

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

Buffer::Buffer(const Session &session, const Artifact &artifact, size_t slot) {
  const MeshAttnArtifactInfo &all = artifact.info;
  if (slot >= all.argumentCount + all.resultCount)
    throw std::out_of_range("the artifact has no such argument or result");
  const MeshAttnTensor *tensor = slot < all.argumentCount
                                     ? all.arguments[slot]
                                     : all.results[slot - all.argumentCount];
  MeshAttnTensorInfo info = describe(tensor);
  shape.assign(info.shape, info.shape + info.dimensionCount);
  elementBytes = info.elementBytes;
  WithoutGil unlocked;
  MeshAttnBuffer *created = nullptr;
  check(meshattnBufferCreate(session.handle.get(), tensor, &created));
  handle.reset(created);
}

Buffer::~Buffer() {
  // This waits its turn behind another thread's run.
  WithoutGil unlocked;
  handle.reset();
}

void Buffer::clear() {
  WithoutGil unlocked;
  check(meshattnBufferFill(get(), 0));
}

void Buffer::scatter(nb::handle array) {
  View view = viewOf(array, /*written=*/false, shape, elementBytes);
  WithoutGil unlocked;
  check(meshattnBufferScatter(get(), view->buf, view->strides));
}

void Buffer::gather(nb::handle array) {
  View view = viewOf(array, /*written=*/true, shape, elementBytes);
  WithoutGil unlocked;
  check(meshattnBufferGather(get(), view->buf, view->strides));
}

/// An array, and the buffer that stands for it in one run.
class Program::Binding {
public:
  Binding(const Slot &slot, nb::handle array, bool written) : slot(slot) {
    if (nb::isinstance<Buffer>(array)) {
      buffer = nb::cast<const Buffer &>(array).get();
      return;
    }
    view = viewOf(array, written, {slot.info.shape, slot.info.dimensionCount},
                  slot.info.elementBytes);
    inPlace = !slot.offsets.empty() && PyBuffer_IsContiguous(view.get(), 'C') &&
              reinterpret_cast<uintptr_t>(view->buf) % kShardAlignment == 0;
  }

  void createBuffer(MeshAttnSession *session) {
    if (buffer)
      return;
    if (inPlace) {
      std::vector<void *> shards;
      shards.reserve(slot.offsets.size());
      for (size_t offset : slot.offsets)
        shards.push_back(static_cast<char *>(view->buf) + offset);
      check(meshattnBufferWrap(session, slot.tensor, shards.data(), &buffer));
    } else {
      check(meshattnBufferCreate(session, slot.tensor, &buffer));
    }
    owned.reset(buffer);
  }

  const Slot &slot;
  View view;
  bool inPlace = true;
  MeshAttnBuffer *buffer = nullptr;
  Handle<MeshAttnBuffer, meshattnBufferDestroy> owned;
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
      buffers.push_back(bindings[alias].buffer);
      continue;
    }
    binding.createBuffer(session.handle.get());
    if (buffers.size() < argumentCount && !binding.inPlace)
      check(meshattnBufferScatter(binding.buffer, binding.view->buf,
                                  binding.view->strides));
    buffers.push_back(binding.buffer);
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
