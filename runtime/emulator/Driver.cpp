// The CUDA driver's entry points.

#include "emulator/Graph.h"
#include "emulator/TensorMap.h"
#include "emulator/ptx/Clock.h"
#include "emulator/ptx/Launch.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

using namespace meshattn::cuda;
using namespace meshattn::emulator;

#define MESHATTN_EXPORT(name, parameters)                                      \
  extern "C" [[gnu::visibility("default")]] CUresult name parameters;
MESHATTN_CUDA_FUNCTIONS(MESHATTN_EXPORT)
MESHATTN_CUDA_OPTIONAL_FUNCTIONS(MESHATTN_EXPORT)
MESHATTN_CUDA_GRAPH_FUNCTIONS(MESHATTN_EXPORT)
#undef MESHATTN_EXPORT

namespace {

constexpr uint32_t kDefaultSharedBytes = 48 * 1024;
constexpr int kGreatestPriority = -5;

struct Event {
  Device &device;
  bool isTimed;
  /// Its last record is one or the other.
  WorkRef recorded;
  CapturePoint captured;
};

struct Module {
  Device &device;
  std::vector<Kernel> kernels;
  std::vector<uint64_t> variables;
  std::map<const Kernel *, CUfunction> functions;
};

struct Function {
  std::shared_ptr<Module> module;
  const Kernel &kernel;
  int64_t dynamicSharedLimit;
};

struct Objects {
  Handles<Event> events{"event"};
  Handles<Module> modules{"module"};
  Handles<Function> functions{"function"};
  Handles<Graph> graphs{"graph"}, instances{"executable graph"};
  Handles<Device> contexts{"context"};
  std::map<const Device *, CUcontext> contextOf;
};

Objects &objects() {
  static auto *all = new Objects; // Lives as long as the machine.
  return *all;
}

/// What `cuGetErrorString` says. It has no destructor, because callers make
/// calls from theirs.
struct LastFailure {
  CUresult status = CUDA_SUCCESS;
  std::array<char, 2048> text;
};
thread_local LastFailure lastFailure;

template <typename Body>
CUresult enter(Body body) {
  Machine &machine = Machine::get();
  std::scoped_lock lock(machine.mutex);
  auto report = [](CUresult status, const char *text) {
    std::snprintf(lastFailure.text.data(), lastFailure.text.size(), "%s", text);
    return lastFailure.status = status;
  };
  try {
    body(machine);
    return CUDA_SUCCESS;
  } catch (const Failure &failure) {
    return report(failure.status, failure.what());
  } catch (const std::bad_alloc &) {
    return report(CUDA_ERROR_OUT_OF_MEMORY,
                  "the emulator's host is out of memory");
  } catch (const std::exception &error) {
    return report(CUDA_ERROR_UNKNOWN, error.what());
  }
}

template <typename T>
T *notNull(T *pointer) {
  if (!pointer)
    fail(CUDA_ERROR_INVALID_VALUE, "a pointer argument is null");
  return pointer;
}

/// An entry point that stores what `body` returns.
template <typename T, typename Body>
CUresult produce(T *result, Body body) {
  return enter([&](Machine &machine) {
    notNull(result);
    *result = body(machine);
  });
}

/// An entry point that acts on a stream of the current context.
template <typename Body>
CUresult onStream(CUstream stream, Body body) {
  return enter([&](Machine &machine) {
    Stream &found = machine.stream(stream, machine.currentDevice());
    checkUsable(found);
    body(machine, found);
  });
}

/// Queues work that a graph can hold.
void submit(Stream &stream, std::function<void()> run) {
  issue(stream, [run = std::move(run)](Stream &target) {
    Machine::get().enqueue(target, run);
  });
}

/// The last record of an event that the host waits for, if there is one.
WorkRef awaitedRecord(CUevent handle) {
  const Event &event = *objects().events.at(handle);
  checkNotCaptured(event.captured, "wait for");
  checkNoCaptureForbids("wait for an event");
  return event.recorded;
}

/// Waiting needs no current context, unless it is for the default stream.
WorkRef markEnd(Machine &machine, CUstream handle) {
  Device &device = reinterpret_cast<uintptr_t>(handle) > 1
                       ? machine.streams.at(handle)->device
                       : machine.currentDevice();
  device.checkUsable();
  Stream &stream = machine.stream(handle, device);
  checkNotCapturing(stream, "wait for");
  checkNoCaptureForbids("wait for a stream");
  return stream.last ? stream.last : machine.enqueue(stream);
}

/// A range of device memory. It is checked when a copy is queued, and again
/// when the copy runs.
struct Range {
  Range(uint64_t address, size_t size) : address(address), size(size) {
    try {
      bytes();
    } catch (const Failure &failure) {
      fail(CUDA_ERROR_INVALID_VALUE, failure.what());
    }
  }
  std::byte *bytes() const {
    return size ? Machine::get().memory.resolve(address, size,
                                                GlobalMemory::kAnyDevice)
                : nullptr;
  }
  uint64_t address;
  size_t size;
};

uint64_t allocate(Machine &machine, const Device &device, uint64_t bytes) {
  uint64_t total = machine.settings().memory,
           used = machine.memory.bytesInUse(device.ordinal);
  if (used > total || bytes > total - used)
    fail(CUDA_ERROR_OUT_OF_MEMORY, "out of memory: device ", device.ordinal,
         " has ", used, " of its ", total, " bytes in use, and ", bytes,
         " more were asked for");
  return machine.memory.allocate(device.ordinal, bytes);
}

int sharedBytesLimit(const Settings &settings) {
  return (settings.arch >= 90 ? 227 : settings.arch == 86 ? 99 : 163) * 1024;
}

void destroyContext(Machine &machine, Device &device) {
  auto isOwned = [&](const auto &object) { return &object.device == &device; };
  machine.discardWork(device);
  dropCaptures(device);
  machine.memory.freeAll(device.ordinal);
  machine.streams.removeIf(isOwned);
  objects().events.removeIf(isOwned);
  objects().modules.removeIf(isOwned);
  objects().functions.removeIf(
      [&](const Function &function) { return isOwned(*function.module); });
  device.failure.reset();
  std::erase_if(machine.memory.peerAccess, [&](std::pair<int, int> pair) {
    return pair.first == device.ordinal || pair.second == device.ordinal;
  });
}

void freeVariables(Machine &machine, const Module &module) {
  for (uint64_t address : module.variables)
    machine.memory.free(address);
}

CUmodule loadModule(Machine &machine, const char *text) {
  checkNoCaptureForbids("load a module");
  auto module = std::make_shared<Module>(Module{machine.currentDevice()});
  auto place = [&](std::span<const std::byte> value) {
    uint64_t address = allocate(machine, module->device, value.size());
    module->variables.push_back(address);
    std::ranges::copy(value, Range(address, value.size()).bytes());
    return address;
  };
  try {
    module->kernels = parseModule(text, machine.settings().arch, place);
    for (const Kernel &kernel : module->kernels)
      if (kernel.staticSharedBytes > kDefaultSharedBytes)
        fail(CUDA_ERROR_INVALID_PTX, "kernel '", kernel.name, "' has ",
             kernel.staticSharedBytes,
             " bytes of static shared memory, over the limit of ",
             kDefaultSharedBytes);
  } catch (const Failure &) {
    freeVariables(machine, *module);
    throw;
  }
  return objects().modules.add<CUmodule>(module);
}

std::string format(const Dim3 &size) {
  return concat("(", size[0], ", ", size[1], ", ", size[2], ")");
}

void checkLaunch(const Launch &launch, const Function &function) {
  const Kernel &kernel = launch.kernel;
  auto refuse = [&](const auto &...reason) {
    fail(CUDA_ERROR_INVALID_VALUE,
         concat("illegal launch of kernel '", kernel.name, "': ", reason...));
  };
  constexpr Dim3 kMaxGrid = {INT32_MAX, 65535, 65535},
                 kMaxBlock = {1024, 1024, 64};
  for (size_t axis = 0; axis < 3; ++axis) {
    if (launch.gridSize[axis] == 0 || launch.gridSize[axis] > kMaxGrid[axis])
      refuse("the grid ", format(launch.gridSize), " is empty or over ",
             format(kMaxGrid));
    if (launch.blockSize[axis] == 0 || launch.blockSize[axis] > kMaxBlock[axis])
      refuse("the block ", format(launch.blockSize), " is empty or over ",
             format(kMaxBlock));
  }
  uint64_t threads = volume(launch.blockSize);
  if (threads > kMaxBlock[0])
    refuse("a block of ", threads, " threads is over the limit of ",
           kMaxBlock[0]);
  if (launch.gridSize[0] % kernel.clusterBlocks)
    refuse("the grid ", format(launch.gridSize), " is not whole clusters of ",
           kernel.clusterBlocks);
  constexpr uint64_t kMaxClusterBlocks = 8;
  if (kernel.clusterBlocks > kMaxClusterBlocks ||
      (threads + kLanes - 1) / kLanes * kernel.clusterBlocks > kMaxWarps)
    refuse("the emulator's clusters have at most ", kMaxClusterBlocks,
           " blocks and ", kMaxWarps, " warps");
  if (kernel.maxThreads && threads > volume(*kernel.maxThreads))
    refuse("a block of ", threads, " threads is over .maxntid ",
           format(*kernel.maxThreads));
  if (kernel.requiredThreads && launch.blockSize != *kernel.requiredThreads)
    refuse("the block ", format(launch.blockSize), " is not .reqntid ",
           format(*kernel.requiredThreads));
  if (kernel.registersAtEntry * threads > kRegistersPerMultiprocessor)
    fail(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, "kernel '", kernel.name,
         "' cannot have ", kernel.registersAtEntry, " registers in each of ",
         threads, " threads");
  if (launch.dynamicSharedBytes > function.dynamicSharedLimit)
    refuse(launch.dynamicSharedBytes,
           " bytes of dynamic shared memory are over its limit of ",
           function.dynamicSharedLimit, ", which cuFuncSetAttribute raises");
  if (function.module->device.ordinal != launch.device)
    fail(CUDA_ERROR_INVALID_HANDLE, "kernel '", kernel.name,
         "' was loaded on device ", function.module->device.ordinal,
         ", but device ", launch.device, " is current");
}

void runAndCount(const Launch &launch, Counts &counts) {
  ++counts.launches[launch.kernel.name];
  std::vector<uint64_t> runs = runGrid(launch);
  for (size_t at = 0; at < runs.size(); ++at)
    if (runs[at])
      counts.instructions[launch.kernel.lines[at].opcode] += runs[at];
}

} // namespace

CUresult cuInit(unsigned flags) {
  return enter([&](Machine &machine) {
    if (flags)
      fail(CUDA_ERROR_INVALID_VALUE, "the flags of cuInit must be 0");
    machine.initialize();
  });
}

CUresult cuDriverGetVersion(int *version) {
  if (!version)
    return CUDA_ERROR_INVALID_VALUE;
  *version = 13000;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
#define MESHATTN_NAME(result, value) {result, #result},
  static constexpr std::pair<CUresult, const char *> kNames[] = {
      MESHATTN_CUDA_RESULTS(MESHATTN_NAME)};
#undef MESHATTN_NAME
  if (!name)
    return CUDA_ERROR_INVALID_VALUE;
  *name = nullptr;
  for (auto [result, text] : kNames)
    if (result == error)
      *name = text;
  return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  CUresult status = cuGetErrorName(error, text);
  if (status == CUDA_SUCCESS && error != CUDA_SUCCESS &&
      error == lastFailure.status)
    *text = lastFailure.text.data();
  return status;
}

CUresult cuDeviceGetCount(int *count) {
  return produce(count, [](Machine &machine) {
    return static_cast<int>(machine.settings().devices);
  });
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  return produce(device, [&](Machine &machine) {
    return machine.device(ordinal).ordinal;
  });
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
  return enter([&](Machine &machine) {
    machine.device(device);
    std::snprintf(notNull(name), std::max(length, 0),
                  "meshattn emulator (sm_%d)",
                  static_cast<int>(machine.settings().arch));
  });
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute,
                              CUdevice device) {
  return produce(value, [&](Machine &machine) {
    machine.device(device);
    auto arch = static_cast<int>(machine.settings().arch);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return static_cast<int>(machine.settings().multiprocessors);
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return arch / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return arch % 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return sharedBytesLimit(machine.settings());
    }
    fail(CUDA_ERROR_NOT_SUPPORTED, "the emulator has no device attribute ",
         attribute);
  });
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
  return produce(can, [&](Machine &machine) {
    return &machine.device(device) != &machine.device(peer);
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice ordinal) {
  return produce(context, [&](Machine &machine) {
    Device &device = machine.device(ordinal);
    ++device.retains;
    CUcontext &handle = objects().contextOf[&device];
    if (!handle)
      handle = objects().contexts.add<CUcontext>(
          {std::shared_ptr<Device>(), &device});
    return handle;
  });
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice ordinal) {
  return enter([&](Machine &machine) {
    Device &device = machine.device(ordinal);
    if (!device.retains)
      fail(CUDA_ERROR_INVALID_CONTEXT, "the context of device ", ordinal,
           " is not retained");
    if (--device.retains == 0)
      destroyContext(machine, device);
  });
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  return produce(context, [](Machine &machine) {
    machine.settings();
    return objects().contextOf[Machine::currentContext()];
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return enter([&](Machine &machine) {
    machine.settings();
    Machine::currentContext() =
        context ? objects().contexts.at(context).get() : nullptr;
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  return enter([&](Machine &machine) {
    Device &device = machine.currentDevice(),
           &other = *objects().contexts.at(peer);
    if (flags || &other == &device)
      fail(CUDA_ERROR_INVALID_VALUE,
           "peer access needs another device and no flags");
    if (!machine.memory.peerAccess.emplace(device.ordinal, other.ordinal)
             .second)
      fail(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED,
           "peer access is already enabled");
  });
}

CUresult cuMemGetInfo_v2(size_t *free, size_t *total) {
  return produce(free, [&](Machine &machine) {
    uint64_t used = machine.memory.bytesInUse(machine.currentDevice().ordinal);
    *notNull(total) = machine.settings().memory;
    return *total - std::min(used, *total);
  });
}

CUresult cuMemAlloc_v2(CUdeviceptr *pointer, size_t bytes) {
  return produce(pointer, [&](Machine &machine) {
    if (bytes == 0)
      fail(CUDA_ERROR_INVALID_VALUE, "an allocation cannot be empty");
    checkNoCaptureForbids("allocate memory");
    return allocate(machine, machine.currentDevice(), bytes);
  });
}

CUresult cuMemFree_v2(CUdeviceptr pointer) {
  // CUDA waits for the device here too.
  return enter([&](Machine &machine) {
    checkNoCaptureForbids("free memory");
    machine.synchronize(machine.currentDevice());
    if (pointer)
      machine.memory.free(pointer);
  });
}

CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr target, const void *source,
                              size_t bytes, CUstream handle) {
  // CUDA stages pageable memory before it returns.
  return onStream(handle, [&](Machine &machine, Stream &stream) {
    checkNotCapturing(stream, "copy pageable memory on");
    Range to(target, bytes);
    const auto *from =
        static_cast<const std::byte *>(bytes ? notNull(source) : source);
    machine.enqueue(stream, [to, staged = std::vector(from, from + bytes)] {
      std::ranges::copy(staged, to.bytes());
    });
  });
}

CUresult cuMemcpyDtoHAsync_v2(void *target, CUdeviceptr source, size_t bytes,
                              CUstream handle) {
  return onStream(handle, [&](Machine &machine, Stream &stream) {
    checkNotCapturing(stream, "copy pageable memory on");
    auto *to = static_cast<std::byte *>(bytes ? notNull(target) : target);
    machine.enqueue(stream, [to, from = Range(source, bytes)] {
      std::copy_n(from.bytes(), from.size, to);
    });
  });
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr target, CUdeviceptr source,
                              size_t bytes, CUstream handle) {
  return onStream(handle, [&](Machine &, Stream &stream) {
    Range to(target, bytes), from(source, bytes);
    if (target != source && target < source + bytes && source < target + bytes)
      fail(CUDA_ERROR_INVALID_VALUE, "the source and target of a copy overlap");
    submit(stream, [to, from] {
      if (to.size)
        std::memmove(to.bytes(), from.bytes(), to.size);
    });
  });
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t bytes,
                         CUstream handle) {
  return onStream(handle, [&](Machine &, Stream &stream) {
    submit(stream, [value, to = Range(target, bytes)] {
      std::fill_n(to.bytes(), to.size, std::byte{value});
    });
  });
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image,
                            unsigned optionCount, CUjit_option *options,
                            void **values) {
  CUresult status = produce(module, [&](Machine &machine) {
    return loadModule(machine, static_cast<const char *>(notNull(image)));
  });
  char *log = nullptr;
  unsigned capacity = 0;
  for (unsigned i = 0; options && values && i < optionCount; ++i) {
    if (options[i] == CU_JIT_ERROR_LOG_BUFFER)
      log = static_cast<char *>(values[i]);
    else if (options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
      capacity = reinterpret_cast<uintptr_t>(values[i]);
  }
  if (log)
    std::snprintf(log, capacity, "%s", status ? lastFailure.text.data() : "");
  return status;
}

CUresult cuModuleUnload(CUmodule handle) {
  return enter([&](Machine &machine) {
    checkNoCaptureForbids("unload a module");
    std::shared_ptr<Module> module = objects().modules.remove(handle);
    for (auto [kernel, function] : module->functions)
      objects().functions.remove(function);
    if (!module->variables.empty())
      machine.synchronize(module->device);
    freeVariables(machine, *module);
  });
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule handle,
                             const char *name) {
  return produce(function, [&](Machine &) {
    const std::shared_ptr<Module> &module = objects().modules.at(handle);
    auto kernel = std::ranges::find(module->kernels, std::string(notNull(name)),
                                    &Kernel::name);
    if (kernel == module->kernels.end())
      fail(CUDA_ERROR_NOT_FOUND, "the module has no kernel '", name, "'");
    CUfunction &found = module->functions[&*kernel];
    if (!found)
      found = objects().functions.add<CUfunction>(std::make_shared<Function>(
          Function{module, *kernel,
                   kDefaultSharedBytes - kernel->staticSharedBytes}));
    return found;
  });
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute,
                            CUfunction handle) {
  return produce(value, [&](Machine &) {
    if (attribute != CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH)
      fail(CUDA_ERROR_NOT_SUPPORTED, "the emulator has no function attribute ",
           attribute);
    uint32_t blocks = objects().functions.at(handle)->kernel.clusterBlocks;
    return blocks > 1 ? static_cast<int>(blocks) : 0;
  });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute,
                            int value) {
  return enter([&](Machine &machine) {
    Function &function = *objects().functions.at(handle);
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
      fail(CUDA_ERROR_NOT_SUPPORTED, "the emulator has no function attribute ",
           attribute);
    int64_t limit = int64_t{sharedBytesLimit(machine.settings())} -
                    function.kernel.staticSharedBytes;
    if (value < 0 || value > limit)
      fail(CUDA_ERROR_INVALID_VALUE, "kernel '", function.kernel.name,
           "' asks for ", value,
           " bytes of dynamic shared memory, but the device has ", limit);
    function.dynamicSharedLimit = value;
  });
}

CUresult cuLaunchKernel(CUfunction handle, unsigned gridX, unsigned gridY,
                        unsigned gridZ, unsigned blockX, unsigned blockY,
                        unsigned blockZ, unsigned sharedBytes,
                        CUstream streamHandle, void **parameters,
                        void **extra) {
  return onStream(streamHandle, [&](Machine &machine, Stream &stream) {
    const Function &function = *objects().functions.at(handle);
    const Kernel &kernel = function.kernel;
    Launch launch{kernel,
                  {gridX, gridY, gridZ},
                  {blockX, blockY, blockZ},
                  sharedBytes,
                  std::vector<std::byte>(kernel.parameterBytes),
                  machine.memory,
                  stream.device.ordinal,
                  machine.settings().seed};
    checkLaunch(launch, function);
    if (extra)
      fail(CUDA_ERROR_NOT_SUPPORTED,
           "the emulator takes parameters one by one, not in 'extra'");
    for (size_t i = 0; i < kernel.parameters.size(); ++i)
      std::memcpy(launch.parameters.data() + kernel.parameters[i].offset,
                  notNull(notNull(parameters)[i]), kernel.parameters[i].size);
    issue(stream,
          [&machine, handle, launch = std::move(launch)](Stream &target) {
            // A graph does not keep its kernels loaded.
            machine.enqueue(
                target, [&machine, launch,
                         keepAlive = objects().functions.at(handle)->module] {
                  runAndCount(launch, machine.counts);
                });
          });
  });
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type,
                                uint32_t rank, void *address,
                                const uint64_t *sizes, const uint64_t *strides,
                                const uint32_t *box, const uint32_t *steps,
                                CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  return enter([&](Machine &machine) {
    machine.currentDevice();
    if (machine.settings().arch < 90)
      fail(CUDA_ERROR_NOT_SUPPORTED, "sm_", machine.settings().arch,
           " has no tensor maps");
    encodeTensorMap(notNull(map),
                    {type, rank, reinterpret_cast<uintptr_t>(notNull(address)),
                     notNull(sizes), rank > 1 ? notNull(strides) : strides,
                     notNull(box), notNull(steps), interleave, swizzle,
                     promotion, fill});
  });
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  return produce(least, [&](Machine &machine) {
    machine.currentDevice();
    *notNull(greatest) = kGreatestPriority;
    return 0;
  });
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags,
                                    int priority) {
  return produce(stream, [&](Machine &machine) {
    return machine.streams.add<CUstream>(std::make_shared<Stream>(
        Stream{machine.currentDevice(), !(flags & CU_STREAM_NON_BLOCKING),
               std::clamp(priority, kGreatestPriority, 0)}));
  });
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  return cuStreamCreateWithPriority(stream, flags, 0);
}

CUresult cuStreamDestroy_v2(CUstream stream) {
  return enter([&](Machine &machine) {
    if (machine.streams.at(stream)->captured.capture)
      checkNotCapturing(*machine.streams.at(stream), "destroy");
    machine.streams.remove(stream);
  });
}

CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode) {
  return onStream(
      handle, [&](Machine &, Stream &stream) { beginCapture(stream, mode); });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  return produce(status, [&](Machine &machine) {
    return captureStatus(machine.stream(stream, machine.currentDevice()));
  });
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  return produce(graph, [&](Machine &machine) {
    *graph = nullptr;
    return objects().graphs.add<CUgraph>(std::make_shared<Graph>(
        endCapture(machine.stream(stream, machine.currentDevice()))));
  });
}

CUresult cuGraphDestroy(CUgraph graph) {
  return enter([&](Machine &machine) {
    objects().graphs.remove(graph);
    machine.wake();
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *instance, CUgraph graph,
                                     unsigned long long flags) {
  return produce(instance, [&](Machine &) {
    if (flags)
      fail(CUDA_ERROR_NOT_SUPPORTED, "the emulator has no flags for graphs");
    return objects().instances.add<CUgraphExec>(
        std::make_shared<Graph>(*objects().graphs.at(graph)));
  });
}

CUresult cuGraphLaunch(CUgraphExec instance, CUstream handle) {
  return onStream(handle, [&](Machine &, Stream &stream) {
    checkNotCapturing(stream, "launch a graph on");
    objects().instances.at(instance)->launch(stream);
  });
}

CUresult cuGraphExecDestroy(CUgraphExec instance) {
  return enter([&](Machine &machine) {
    objects().instances.remove(instance);
    machine.wake();
  });
}

CUresult cuStreamQuery(CUstream stream) {
  return enter([&](Machine &machine) {
    if (!machine.poll(markEnd(machine, stream)))
      fail(CUDA_ERROR_NOT_READY, "the stream waits for another rank");
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return enter(
      [&](Machine &machine) { machine.synchronize(markEnd(machine, stream)); });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
  return onStream(handle, [&](Machine &machine, Stream &stream) {
    const Event &awaited = *objects().events.at(event);
    if (awaited.captured.capture ||
        (awaited.recorded && stream.captured.capture))
      waitInCapture(stream, awaited.captured);
    else if (awaited.recorded)
      machine.enqueue(stream)->after.push_back(awaited.recorded);
  });
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  return produce(event, [&](Machine &machine) {
    return objects().events.add<CUevent>(std::make_shared<Event>(
        Event{machine.currentDevice(), !(flags & CU_EVENT_DISABLE_TIMING)}));
  });
}

CUresult cuEventDestroy_v2(CUevent event) {
  return enter([&](Machine &) { objects().events.remove(event); });
}

CUresult cuEventRecord(CUevent eventHandle, CUstream handle) {
  return onStream(handle, [&](Machine &machine, Stream &stream) {
    Event &event = *objects().events.at(eventHandle);
    if (&event.device != &stream.device)
      fail(CUDA_ERROR_INVALID_HANDLE, "an event of device ",
           event.device.ordinal, " is recorded on a stream of device ",
           stream.device.ordinal);
    event.captured = stream.captured;
    event.recorded = event.captured.capture ? nullptr : machine.enqueue(stream);
  });
}

CUresult cuEventQuery(CUevent event) {
  return enter([&](Machine &machine) {
    WorkRef recorded = awaitedRecord(event);
    if (recorded && !machine.poll(recorded))
      fail(CUDA_ERROR_NOT_READY, "the event waits for another rank");
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return enter([&](Machine &machine) {
    if (WorkRef recorded = awaitedRecord(event))
      machine.synchronize(recorded);
  });
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
  return produce(milliseconds, [&](Machine &) {
    const Event &first = *objects().events.at(start),
                &last = *objects().events.at(end);
    for (const Event *event : {&first, &last})
      checkNotCaptured(event->captured, "time");
    if (!first.isTimed || !last.isTimed || !first.recorded || !last.recorded ||
        &first.device != &last.device)
      fail(CUDA_ERROR_INVALID_HANDLE,
           "both events must be timed, recorded and of one device");
    first.device.checkUsable();
    const std::optional<Time> &from = first.recorded->finished,
                              &to = last.recorded->finished;
    if (!from || !to)
      fail(CUDA_ERROR_NOT_READY, "an event has not been waited for");
    return std::chrono::duration<float, std::milli>(*to - *from).count();
  });
}
