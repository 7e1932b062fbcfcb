#include "cuda/CudaDevice.h"

#include "core/Artifact.h"
#include "core/Error.h"
#include "core/TensorMap.h"
#include "cpu/Host.h"

#include <algorithm>
#include <array>
#include <bit>
#include <map>

namespace meshattn::runtime {
using namespace cuda;
namespace {

using Scope = CudaDevice::Scope;

CUdeviceptr toAddress(const void *pointer) {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

CUdevice deviceAt(const Driver &driver, int ordinal) {
  CUdevice device = 0;
  driver.check(driver.cuDeviceGet(&device, ordinal), "open a GPU");
  return device;
}

struct CudaEvent : Event {
  CudaEvent(const CudaDevice &device, bool timed) : device(device) {
    Scope cu(device);
    cu->check(cu->cuEventCreate(&handle, timed ? CU_EVENT_DEFAULT
                                               : CU_EVENT_DISABLE_TIMING),
              "create an event");
  }
  ~CudaEvent() override { Scope(device)->cuEventDestroy_v2(handle); }

  const CudaDevice &device;
  CUevent handle = nullptr;
};

CUevent handleOf(const Event &event) {
  return static_cast<const CudaEvent &>(event).handle;
}

struct CudaKernel : Kernel {
  CUfunction function = nullptr;
  unsigned threads = 0, sharedBytes = 0;
  /// 0 unless its PTX requires a cluster.
  int clusterBlocks = 0;
};

class CudaImage : public Image {
public:
  CudaImage(const CudaDevice &device, const std::string &ptx) : device(device) {
    std::array<char, 4096> log{};
    std::array options = {CU_JIT_ERROR_LOG_BUFFER,
                          CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
    std::array<void *, 2> values = {log.data(),
                                    reinterpret_cast<void *>(log.size() - 1)};
    Scope cu(device);
    cu->check(cu->cuModuleLoadDataEx(&module, ptx.c_str(), options.size(),
                                     options.data(), values.data()),
              "load a kernel's PTX", log.data());
  }
  ~CudaImage() override { Scope(device)->cuModuleUnload(module); }

  std::unique_ptr<Kernel> findKernel(const format::Kernel &stored) override {
    auto kernel = std::make_unique<CudaKernel>();
    kernel->threads = stored.threads();
    kernel->sharedBytes = stored.scratch_bytes();
    Scope cu(device);
    CUresult found = cu->cuModuleGetFunction(&kernel->function, module,
                                             stored.name()->c_str());
    verify(found != CUDA_ERROR_NOT_FOUND, "kernel ", stored.name()->c_str(),
           " is not in its image");
    cu->check(found, "find a kernel");
    // Drivers before Hopper's do not know this attribute.
    if (stored.tensor_map_count())
      cu->check(cu->cuFuncGetAttribute(&kernel->clusterBlocks,
                                       CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH,
                                       kernel->function),
                "query a kernel");
    // Programs share the function, so its allowance only ever grows.
    unsigned &allowed = allowedSharedBytes[kernel->function];
    if (kernel->sharedBytes > allowed) {
      cu->check(cu->cuFuncSetAttribute(
                    kernel->function,
                    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    static_cast<int>(kernel->sharedBytes)),
                "give a kernel its shared memory");
      allowed = kernel->sharedBytes;
    }
    return kernel;
  }

private:
  const CudaDevice &device;
  CUmodule module = nullptr;
  std::map<CUfunction, unsigned> allowedSharedBytes;
};

class CudaStream : public Stream {
public:
  CudaStream(const CudaDevice &device, bool urgent) : device(device) {
    Scope cu(device);
    int least = 0, greatest = 0;
    cu->check(cu->cuCtxGetStreamPriorityRange(&least, &greatest),
              "query a GPU");
    cu->check(cu->cuStreamCreateWithPriority(&own, CU_STREAM_NON_BLOCKING,
                                             urgent ? greatest : least),
              "create a stream");
    stream = own;
  }
  ~CudaStream() override { Scope(device)->cuStreamDestroy_v2(own); }

  void launch(const Kernel &kernel, int64_t blocks,
              std::span<int64_t> parameters, std::span<EncodedMap *const> maps,
              uint64_t) override {
    const auto &entry = static_cast<const CudaKernel &>(kernel);
    std::array<void *, kMaxParameters + kMaxTensorMaps> pointers;
    for (size_t i = 0; i < parameters.size(); ++i)
      pointers[i] = &parameters[i];
    std::ranges::copy(maps, pointers.begin() + parameters.size());
    // A persistent grid may have been cut to an odd number of multiprocessors.
    if (int64_t each = entry.clusterBlocks)
      blocks = std::max(blocks / each, int64_t{1}) * each;
    Scope cu(device);
    cu->check(cu->cuLaunchKernel(entry.function, blocks, 1, 1, entry.threads, 1,
                                 1, entry.sharedBytes, stream, pointers.data(),
                                 nullptr),
              "launch a kernel");
  }

  void copy(void *target, const void *source, size_t bytes) override {
    Scope cu(device);
    cu->check(cu->cuMemcpyDtoDAsync_v2(toAddress(target), toAddress(source),
                                       bytes, stream),
              "copy GPU memory");
  }

  void fill(void *target, uint8_t byte, size_t bytes) override {
    Scope cu(device);
    cu->check(cu->cuMemsetD8Async(toAddress(target), byte, bytes, stream),
              "fill GPU memory");
  }

  void upload(void *target, size_t bytes,
              const std::function<void(void *)> &produce) override {
    auto staging = allocateStaging(bytes);
    produce(staging.get());
    Scope cu(device);
    cu->check(cu->cuMemcpyHtoDAsync_v2(toAddress(target), staging.get(), bytes,
                                       stream),
              "copy to the GPU");
    cu->check(cu->cuStreamSynchronize(stream), "copy to the GPU");
  }

  void download(const void *source, size_t bytes,
                const std::function<void(const void *)> &consume) override {
    auto staging = allocateStaging(bytes);
    Scope cu(device);
    cu->check(cu->cuMemcpyDtoHAsync_v2(staging.get(), toAddress(source), bytes,
                                       stream),
              "copy from the GPU");
    cu->check(cu->cuStreamSynchronize(stream), "copy from the GPU");
    consume(staging.get());
  }

  void record(Event &event) override {
    Scope cu(device);
    cu->check(cu->cuEventRecord(handleOf(event), stream), "record an event");
  }

  void wait(const Event &event) override {
    Scope cu(device);
    cu->check(cu->cuStreamWaitEvent(stream, handleOf(event), 0),
              "wait for an event");
  }

  bool isIdle() override {
    Scope cu(device);
    CUresult result = cu->cuStreamQuery(stream);
    if (result == CUDA_ERROR_NOT_READY)
      return false;
    cu->check(result, "finish the GPU's work");
    return true;
  }

  bool isCapturing() const override {
    CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
    // Whatever makes this fail is reported by the stream's next use.
    return Scope(device)->cuStreamIsCapturing(stream, &status) ==
               CUDA_SUCCESS &&
           status != CU_STREAM_CAPTURE_STATUS_NONE;
  }

  void *handle() const override { return stream; }
  void redirect(std::optional<void *> handle) override {
    stream = static_cast<CUstream>(handle.value_or(own));
  }

private:
  static std::unique_ptr<std::byte[]> allocateStaging(size_t bytes) {
    checkHostMemory(static_cast<double>(bytes));
    return std::make_unique_for_overwrite<std::byte[]>(bytes);
  }

  const CudaDevice &device;
  CUstream own = nullptr, stream = nullptr;
};

} // namespace

CudaDevice::Scope::Scope(const CudaDevice &device) : device(device) {
  device.driver.cuCtxGetCurrent(&previous);
  if (previous != device.context)
    device.driver.cuCtxSetCurrent(device.context);
}

CudaDevice::Scope::~Scope() {
  if (previous != device.context)
    device.driver.cuCtxSetCurrent(previous);
}

CudaDevice::CudaDevice(const Driver &driver, int ordinal)
    : driver(driver), device(deviceAt(driver, ordinal)) {
  std::array<char, 256> model{};
  driver.check(driver.cuDeviceGetName(model.data(), model.size() - 1, device),
               "name a GPU");
  description = concat("GPU ", ordinal, " (", model.data(), ")");
  driver.check(driver.cuDevicePrimaryCtxRetain(&context, device),
               "open a GPU's context");
}

CudaDevice::~CudaDevice() { driver.cuDevicePrimaryCtxRelease_v2(device); }

bool CudaDevice::canReach(const Driver &driver, int ordinal, int peer) {
  int can = 1;
  if (ordinal != peer)
    driver.check(driver.cuDeviceCanAccessPeer(&can, deviceAt(driver, ordinal),
                                              deviceAt(driver, peer)),
                 "query peer access");
  return can != 0;
}

void CudaDevice::enableAccessTo(const CudaDevice &peer) const {
  if (&peer == this)
    return;
  CUresult result = Scope(*this)->cuCtxEnablePeerAccess(peer.context, 0);
  if (result != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
    driver.check(result, "let GPUs read each other's memory, as the in-process "
                         "communicator needs");
}

int CudaDevice::attribute(CUdevice_attribute which) const {
  int value = 0;
  driver.check(driver.cuDeviceGetAttribute(&value, which, device),
               "query a GPU");
  return value;
}

/// Hopper's kernels are PTX 8.1, which came with CUDA 12.1.
static bool servesHopper(const Driver &driver) {
  int version = 0;
  driver.check(driver.cuDriverGetVersion(&version), "query the driver");
  return version >= 12010 && driver.cuTensorMapEncodeTiled;
}

void CudaDevice::checkRuns(const format::Program &program) const {
  require(program.target() != format::Target::Cpu,
          "the artifact is for the CPU, but the session is on CUDA");
  int major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR),
      minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  // Hopper's own instructions exist on no later GPU.
  bool hopper = program.target() == format::Target::Sm90;
  if (hopper ? major != 9 : major < 8)
    fail(MeshAttnCodeUnsupported, "the artifact needs compute capability ",
         hopper ? "9.0" : "8.0 or later", ", but ", description, " has ", major,
         ".", minor, "; compile it for ", major < 8 ? "cpu" : "sm_80");
  if (hopper && !servesHopper(driver))
    fail(MeshAttnCodeUnsupported,
         "the artifact is for sm_90, which needs a driver for CUDA 12.1 or "
         "later; "
         "update the NVIDIA driver, or compile it for sm_80");
  unsigned limit =
      attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  for (const format::Kernel *kernel : Items(program.kernels()))
    if (kernel->scratch_bytes() > limit)
      fail(MeshAttnCodeUnsupported, "kernel ", kernel->name()->c_str(),
           " needs ", kernel->scratch_bytes(), " bytes of shared memory, but ",
           description, " has ", limit);
}

format::Target CudaDevice::bestTarget() const {
  int major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  if (major == 9 && servesHopper(driver))
    return format::Target::Sm90;
  return major < 8 ? format::Target::Cpu : format::Target::Sm80;
}

int CudaDevice::multiprocessorCount() const {
  return attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
}

EncodedMap CudaDevice::encode(const format::TensorMap &map,
                              const MapShape &shape, std::byte *address) const {
  // In the order of format::ElementType.
  constexpr std::array kTypes = {
      CU_TENSOR_MAP_DATA_TYPE_FLOAT32,  CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
      CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, CU_TENSOR_MAP_DATA_TYPE_INT32,
      CU_TENSOR_MAP_DATA_TYPE_UINT8,    CU_TENSOR_MAP_DATA_TYPE_UINT8,
      CU_TENSOR_MAP_DATA_TYPE_INT64,    CU_TENSOR_MAP_DATA_TYPE_UINT8,
      CU_TENSOR_MAP_DATA_TYPE_FLOAT64};
  static_assert(kTypes.size() ==
                static_cast<size_t>(format::ElementType::MAX) + 1);
  // Spans of 0, 32, 64 and 128 bytes are numbered 0 to 3.
  auto swizzle =
      static_cast<CUtensorMapSwizzle>(std::bit_width(map.swizzle_bytes() / 32));

  std::array<uint32_t, kMaxMapDimensions> box{}, steps{};
  uint32_t rank = 0;
  for (const format::MapDimension *dimension : Items(map.dimensions())) {
    box[rank] = dimension->box();
    steps[rank++] = 1;
  }
  CUtensorMap encoded{};
  // The driver takes no stride for the first dimension.
  driver.check(Scope(*this)->cuTensorMapEncodeTiled(
                   &encoded, kTypes[static_cast<size_t>(map.type())], rank,
                   address, shape.sizes.data(), shape.strides.data() + 1,
                   box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                   swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                   CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
               "encode a tensor map");
  return std::bit_cast<EncodedMap>(encoded);
}

void CudaDevice::checkMemory(double bytes) const {
  size_t free = 0, total = 0;
  driver.check(Scope(*this)->cuMemGetInfo_v2(&free, &total),
               "query GPU memory");
  checkFits(bytes, static_cast<double>(free), description);
}

Memory CudaDevice::allocate(size_t bytes) {
  CUdeviceptr address = 0;
  driver.check(Scope(*this)->cuMemAlloc_v2(&address, bytes),
               "allocate GPU memory");
  return {reinterpret_cast<std::byte *>(address), [this](std::byte *memory) {
            Scope(*this)->cuMemFree_v2(toAddress(memory));
          }};
}

std::unique_ptr<Image> CudaDevice::loadImage(const std::string &code) {
  return std::make_unique<CudaImage>(*this, code);
}

std::unique_ptr<Stream> CudaDevice::createStream(bool urgent) {
  return std::make_unique<CudaStream>(*this, urgent);
}

std::unique_ptr<Event> CudaDevice::createEvent(bool timed) {
  return std::make_unique<CudaEvent>(*this, timed);
}

bool CudaDevice::isReached(const Event &event) const {
  return Scope(*this)->cuEventQuery(handleOf(event)) != CUDA_ERROR_NOT_READY;
}

double CudaDevice::secondsBetween(const Event &start, const Event &end) const {
  float milliseconds = 0;
  driver.check(Scope(*this)->cuEventElapsedTime(&milliseconds, handleOf(start),
                                                handleOf(end)),
               "read the GPU's clock");
  return milliseconds * 1e-3;
}

} // namespace meshattn::runtime
