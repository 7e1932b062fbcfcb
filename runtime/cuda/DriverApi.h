//===- DriverApi.h - The part of the CUDA driver API that we use ----------===//
//
// The driver is opened at run time, so building needs no toolkit. Layouts,
// constants and symbol names are NVIDIA's, and a test compares them with
// cuda.h. Each list is an X-macro, read by the runtime, the emulator and that
// test.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_CUDA_DRIVERAPI_H
#define MESHATTN_RUNTIME_CUDA_DRIVERAPI_H

#include <array>
#include <cstddef>
#include <cstdint>

#define MESHATTN_CUDA_RESULTS(X)                                               \
  X(CUDA_SUCCESS, 0)                                                           \
  X(CUDA_ERROR_INVALID_VALUE, 1)                                               \
  X(CUDA_ERROR_OUT_OF_MEMORY, 2)                                               \
  X(CUDA_ERROR_NOT_INITIALIZED, 3)                                             \
  X(CUDA_ERROR_NO_DEVICE, 100)                                                 \
  X(CUDA_ERROR_INVALID_DEVICE, 101)                                            \
  X(CUDA_ERROR_INVALID_IMAGE, 200)                                             \
  X(CUDA_ERROR_INVALID_CONTEXT, 201)                                           \
  X(CUDA_ERROR_NO_BINARY_FOR_GPU, 209)                                         \
  X(CUDA_ERROR_INVALID_PTX, 218)                                               \
  X(CUDA_ERROR_UNSUPPORTED_PTX_VERSION, 222)                                   \
  X(CUDA_ERROR_INVALID_HANDLE, 400)                                            \
  X(CUDA_ERROR_ILLEGAL_STATE, 401)                                             \
  X(CUDA_ERROR_NOT_FOUND, 500)                                                 \
  X(CUDA_ERROR_NOT_READY, 600)                                                 \
  X(CUDA_ERROR_ILLEGAL_ADDRESS, 700)                                           \
  X(CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, 701)                                   \
  X(CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, 704)                               \
  X(CUDA_ERROR_ILLEGAL_INSTRUCTION, 715)                                       \
  X(CUDA_ERROR_MISALIGNED_ADDRESS, 716)                                        \
  X(CUDA_ERROR_LAUNCH_FAILED, 719)                                             \
  X(CUDA_ERROR_NOT_SUPPORTED, 801)                                             \
  X(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, 900)                                \
  X(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, 901)                                \
  X(CUDA_ERROR_STREAM_CAPTURE_MERGE, 902)                                      \
  X(CUDA_ERROR_STREAM_CAPTURE_UNMATCHED, 903)                                  \
  X(CUDA_ERROR_STREAM_CAPTURE_UNJOINED, 904)                                   \
  X(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, 905)                                  \
  X(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, 906)                                   \
  X(CUDA_ERROR_CAPTURED_EVENT, 907)                                            \
  X(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, 908)                               \
  X(CUDA_ERROR_UNKNOWN, 999)

#define MESHATTN_CUDA_DEVICE_ATTRIBUTES(X)                                     \
  X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                              \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                          \
  X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                          \
  X(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)

#define MESHATTN_CUDA_FUNCTION_ATTRIBUTES(X)                                   \
  X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)                        \
  X(CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH, 11)

#define MESHATTN_CUDA_JIT_OPTIONS(X)                                           \
  X(CU_JIT_ERROR_LOG_BUFFER, 5)                                                \
  X(CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES, 6)

#define MESHATTN_CUDA_FLAGS(X)                                                 \
  X(CU_STREAM_NON_BLOCKING, 1)                                                 \
  X(CU_EVENT_DEFAULT, 0)                                                       \
  X(CU_EVENT_BLOCKING_SYNC, 1)                                                 \
  X(CU_EVENT_DISABLE_TIMING, 2)

#define MESHATTN_CUDA_CAPTURE_MODES(X)                                         \
  X(CU_STREAM_CAPTURE_MODE_GLOBAL, 0)                                          \
  X(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 1)                                    \
  X(CU_STREAM_CAPTURE_MODE_RELAXED, 2)

#define MESHATTN_CUDA_CAPTURE_STATUSES(X)                                      \
  X(CU_STREAM_CAPTURE_STATUS_NONE, 0)                                          \
  X(CU_STREAM_CAPTURE_STATUS_ACTIVE, 1)                                        \
  X(CU_STREAM_CAPTURE_STATUS_INVALIDATED, 2)

#define MESHATTN_CUDA_MAP_DATA_TYPES(X)                                        \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT8, 0)                                          \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                                         \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT32, 2)                                         \
  X(CU_TENSOR_MAP_DATA_TYPE_INT32, 3)                                          \
  X(CU_TENSOR_MAP_DATA_TYPE_UINT64, 4)                                         \
  X(CU_TENSOR_MAP_DATA_TYPE_INT64, 5)                                          \
  X(CU_TENSOR_MAP_DATA_TYPE_FLOAT16, 6)                                        \
  X(CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 7)                                        \
  X(CU_TENSOR_MAP_DATA_TYPE_FLOAT64, 8)                                        \
  X(CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 9)

#define MESHATTN_CUDA_MAP_INTERLEAVES(X) X(CU_TENSOR_MAP_INTERLEAVE_NONE, 0)

#define MESHATTN_CUDA_MAP_SWIZZLES(X)                                          \
  X(CU_TENSOR_MAP_SWIZZLE_NONE, 0)                                             \
  X(CU_TENSOR_MAP_SWIZZLE_32B, 1)                                              \
  X(CU_TENSOR_MAP_SWIZZLE_64B, 2)                                              \
  X(CU_TENSOR_MAP_SWIZZLE_128B, 3)

#define MESHATTN_CUDA_MAP_PROMOTIONS(X)                                        \
  X(CU_TENSOR_MAP_L2_PROMOTION_NONE, 0)                                        \
  X(CU_TENSOR_MAP_L2_PROMOTION_L2_64B, 1)                                      \
  X(CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)                                     \
  X(CU_TENSOR_MAP_L2_PROMOTION_L2_256B, 3)

#define MESHATTN_CUDA_MAP_FILLS(X) X(CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)

/// X(symbol, parameters). Every function returns a CUresult.
// clang-format off
#define MESHATTN_CUDA_FUNCTIONS(X)                                             \
  X(cuInit, (unsigned flags))                                                  \
  X(cuDriverGetVersion, (int *version))                                        \
  X(cuGetErrorName, (CUresult error, const char **name))                       \
  X(cuGetErrorString, (CUresult error, const char **text))                     \
  X(cuDeviceGetCount, (int *count))                                            \
  X(cuDeviceGet, (CUdevice *device, int ordinal))                              \
  X(cuDeviceGetName, (char *name, int length, CUdevice device))                \
  X(cuDeviceGetAttribute,                                                      \
    (int *value, CUdevice_attribute attribute, CUdevice device))               \
  X(cuDeviceCanAccessPeer, (int *can, CUdevice device, CUdevice peer))         \
  X(cuDevicePrimaryCtxRetain, (CUcontext *context, CUdevice device))           \
  X(cuDevicePrimaryCtxRelease_v2, (CUdevice device))                           \
  X(cuCtxGetCurrent, (CUcontext *context))                                     \
  X(cuCtxSetCurrent, (CUcontext context))                                      \
  X(cuCtxEnablePeerAccess, (CUcontext peer, unsigned flags))                   \
  X(cuMemGetInfo_v2, (size_t *free, size_t *total))                            \
  X(cuMemAlloc_v2, (CUdeviceptr *pointer, size_t bytes))                       \
  X(cuMemFree_v2, (CUdeviceptr pointer))                                       \
  X(cuMemcpyHtoDAsync_v2,                                                      \
    (CUdeviceptr target, const void *source, size_t bytes, CUstream stream))   \
  X(cuMemcpyDtoHAsync_v2,                                                      \
    (void *target, CUdeviceptr source, size_t bytes, CUstream stream))         \
  X(cuMemcpyDtoDAsync_v2,                                                      \
    (CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream))   \
  X(cuMemsetD8Async,                                                           \
    (CUdeviceptr target, unsigned char value, size_t bytes, CUstream stream))  \
  X(cuModuleLoadDataEx,                                                        \
    (CUmodule *module, const void *image, unsigned optionCount,                \
     CUjit_option *options, void **values))                                    \
  X(cuModuleUnload, (CUmodule module))                                         \
  X(cuModuleGetFunction,                                                       \
    (CUfunction *function, CUmodule module, const char *name))                 \
  X(cuFuncGetAttribute, \
    (int *value, CUfunction_attribute attribute, CUfunction function)) \
  X(cuFuncSetAttribute,                                                        \
    (CUfunction function, CUfunction_attribute attribute, int value))          \
  X(cuLaunchKernel,                                                            \
    (CUfunction function, unsigned gridX, unsigned gridY, unsigned gridZ,      \
     unsigned blockX, unsigned blockY, unsigned blockZ, unsigned sharedBytes,  \
     CUstream stream, void **parameters, void **extra))                        \
  X(cuStreamCreate, (CUstream *stream, unsigned flags))                        \
  X(cuStreamCreateWithPriority,                                                \
    (CUstream *stream, unsigned flags, int priority))                          \
  X(cuCtxGetStreamPriorityRange, (int *least, int *greatest))                  \
  X(cuStreamDestroy_v2, (CUstream stream))                                     \
  X(cuStreamQuery, (CUstream stream))                                          \
  X(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus *status))     \
  X(cuStreamSynchronize, (CUstream stream))                                    \
  X(cuStreamWaitEvent, (CUstream stream, CUevent event, unsigned flags))       \
  X(cuEventCreate, (CUevent *event, unsigned flags))                           \
  X(cuEventDestroy_v2, (CUevent event))                                        \
  X(cuEventRecord, (CUevent event, CUstream stream))                           \
  X(cuEventQuery, (CUevent event))                                             \
  X(cuEventSynchronize, (CUevent event))                                       \
  X(cuEventElapsedTime, (float *milliseconds, CUevent start, CUevent end))

/// Drivers before CUDA 12 lack these.
#define MESHATTN_CUDA_OPTIONAL_FUNCTIONS(X)                                    \
  X(cuTensorMapEncodeTiled,                                                    \
    (CUtensorMap *map, CUtensorMapDataType type, uint32_t rank, void *address, \
     const uint64_t *sizes, const uint64_t *strides, const uint32_t *box,      \
     const uint32_t *steps, CUtensorMapInterleave interleave,                  \
     CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,             \
     CUtensorMapFloatOOBfill fill))

/// For callers that capture a run. The runtime itself uses none of these.
#define MESHATTN_CUDA_GRAPH_FUNCTIONS(X)                                       \
  X(cuStreamBeginCapture_v2, (CUstream stream, CUstreamCaptureMode mode))      \
  X(cuStreamEndCapture, (CUstream stream, CUgraph *graph))                     \
  X(cuGraphDestroy, (CUgraph graph))                                           \
  X(cuGraphInstantiateWithFlags,                                               \
    (CUgraphExec *instance, CUgraph graph, unsigned long long flags))          \
  X(cuGraphLaunch, (CUgraphExec instance, CUstream stream))                    \
  X(cuGraphExecDestroy, (CUgraphExec instance))
// clang-format on

struct CUctx_st;
struct CUmod_st;
struct CUfunc_st;
struct CUstream_st;
struct CUevent_st;
struct CUgraph_st;
struct CUgraphExec_st;

namespace meshattn::cuda {

using CUdevice = int;
using CUdeviceptr = unsigned long long;
using CUcontext = CUctx_st *;
using CUmodule = CUmod_st *;
using CUfunction = CUfunc_st *;
using CUstream = CUstream_st *;
using CUevent = CUevent_st *;
using CUgraph = CUgraph_st *;
using CUgraphExec = CUgraphExec_st *;

#define MESHATTN_ENUMERATOR(name, value) name = (value),
enum CUresult : unsigned { MESHATTN_CUDA_RESULTS(MESHATTN_ENUMERATOR) };
enum CUdevice_attribute : unsigned {
  MESHATTN_CUDA_DEVICE_ATTRIBUTES(MESHATTN_ENUMERATOR)
};
enum CUfunction_attribute : unsigned {
  MESHATTN_CUDA_FUNCTION_ATTRIBUTES(MESHATTN_ENUMERATOR)
};
enum CUjit_option : unsigned { MESHATTN_CUDA_JIT_OPTIONS(MESHATTN_ENUMERATOR) };
enum CUflags : unsigned { MESHATTN_CUDA_FLAGS(MESHATTN_ENUMERATOR) };
enum CUstreamCaptureMode : unsigned {
  MESHATTN_CUDA_CAPTURE_MODES(MESHATTN_ENUMERATOR)
};
enum CUstreamCaptureStatus : unsigned {
  MESHATTN_CUDA_CAPTURE_STATUSES(MESHATTN_ENUMERATOR)
};
enum CUtensorMapDataType : unsigned {
  MESHATTN_CUDA_MAP_DATA_TYPES(MESHATTN_ENUMERATOR)
};
enum CUtensorMapInterleave : unsigned {
  MESHATTN_CUDA_MAP_INTERLEAVES(MESHATTN_ENUMERATOR)
};
enum CUtensorMapSwizzle : unsigned {
  MESHATTN_CUDA_MAP_SWIZZLES(MESHATTN_ENUMERATOR)
};
enum CUtensorMapL2promotion : unsigned {
  MESHATTN_CUDA_MAP_PROMOTIONS(MESHATTN_ENUMERATOR)
};
enum CUtensorMapFloatOOBfill : unsigned {
  MESHATTN_CUDA_MAP_FILLS(MESHATTN_ENUMERATOR)
};
#undef MESHATTN_ENUMERATOR

struct alignas(128) CUtensorMap {
  std::array<uint64_t, 16> opaque;
};

/// The driver's entry points.
struct DriverApi {
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define MESHATTN_POINTER(name, parameters) CUresult(*name) parameters = nullptr;
  MESHATTN_CUDA_FUNCTIONS(MESHATTN_POINTER)
  MESHATTN_CUDA_OPTIONAL_FUNCTIONS(MESHATTN_POINTER)
#undef MESHATTN_POINTER
};

} // namespace meshattn::cuda

#endif // MESHATTN_RUNTIME_CUDA_DRIVERAPI_H
