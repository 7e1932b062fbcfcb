//===- NcclApi.h - The part of NCCL that we use ---------------------------===//
//
// As DriverApi.h, for nccl.h. The runtime makes communicators for all its ranks
// from one thread, inside a group, and then drives each rank from its own.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_CUDA_NCCLAPI_H
#define MESHATTN_RUNTIME_CUDA_NCCLAPI_H

#include "cuda/DriverApi.h"

#include <climits>

#define MESHATTN_NCCL_RESULTS(X)                                               \
  X(ncclSuccess, 0)                                                            \
  X(ncclUnhandledCudaError, 1)                                                 \
  X(ncclSystemError, 2)                                                        \
  X(ncclInternalError, 3)                                                      \
  X(ncclInvalidArgument, 4)                                                    \
  X(ncclInvalidUsage, 5)                                                       \
  X(ncclRemoteError, 6)                                                        \
  X(ncclInProgress, 7)

#define MESHATTN_NCCL_DATA_TYPES(X)                                            \
  X(ncclInt8, 0)                                                               \
  X(ncclUint8, 1)                                                              \
  X(ncclInt32, 2)                                                              \
  X(ncclInt64, 4)                                                              \
  X(ncclFloat16, 6)                                                            \
  X(ncclFloat32, 7)                                                            \
  X(ncclBfloat16, 9)

#define MESHATTN_NCCL_REDUCTIONS(X)                                            \
  X(ncclSum, 0)                                                                \
  X(ncclMax, 2)

/// X(result, symbol, parameters). All are in NCCL 2.18.
// clang-format off
#define MESHATTN_NCCL_FUNCTIONS(X)                                             \
  X(const char *, ncclGetErrorString, (ncclResult_t result))                   \
  X(const char *, ncclGetLastError, (ncclComm_t comm))                         \
  X(ncclResult_t, ncclGetVersion, (int *version))                              \
  X(ncclResult_t, ncclGetUniqueId, (ncclUniqueId *id))                         \
  X(ncclResult_t, ncclCommInitRank,                                            \
    (ncclComm_t *comm, int ranks, ncclUniqueId id, int rank))                  \
  X(ncclResult_t, ncclCommInitRankConfig,                                      \
    (ncclComm_t *comm, int ranks, ncclUniqueId id, int rank,                   \
     ncclConfig_t *config))                                                    \
  X(ncclResult_t, ncclCommSplit,                                               \
    (ncclComm_t comm, int color, int key, ncclComm_t *part,                    \
     ncclConfig_t *config))                                                    \
  X(ncclResult_t, ncclCommDestroy, (ncclComm_t comm))                          \
  X(ncclResult_t, ncclCommAbort, (ncclComm_t comm))                            \
  X(ncclResult_t, ncclCommGetAsyncError,                                       \
    (ncclComm_t comm, ncclResult_t *error))                                    \
  X(ncclResult_t, ncclGroupStart, ())                                          \
  X(ncclResult_t, ncclGroupEnd, ())                                            \
  X(ncclResult_t, ncclAllGather,                                               \
    (const void *source, void *target, size_t sourceCount,                     \
     ncclDataType_t type, ncclComm_t comm, CUstream stream))                   \
  X(ncclResult_t, ncclAllReduce,                                               \
    (const void *source, void *target, size_t count, ncclDataType_t type,      \
     ncclRedOp_t op, ncclComm_t comm, CUstream stream))                        \
  X(ncclResult_t, ncclReduceScatter,                                           \
    (const void *source, void *target, size_t targetCount,                     \
     ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, CUstream stream))   \
  X(ncclResult_t, ncclSend,                                                    \
    (const void *source, size_t count, ncclDataType_t type, int peer,          \
     ncclComm_t comm, CUstream stream))                                        \
  X(ncclResult_t, ncclRecv,                                                    \
    (void *target, size_t count, ncclDataType_t type, int peer,                \
     ncclComm_t comm, CUstream stream))

/// Those that older releases lack.
#define MESHATTN_NCCL_OPTIONAL_FUNCTIONS(X)                                    \
  X(ncclResult_t, ncclCommRevoke, (ncclComm_t comm, int flags))                \
  X(ncclResult_t, ncclAlltoAll,                                                \
    (const void *source, void *target, size_t pieceCount, ncclDataType_t type, \
     ncclComm_t comm, CUstream stream))
// clang-format on

struct ncclComm;

namespace meshattn::cuda {

using ncclComm_t = ncclComm *;
struct ncclUniqueId {
  char internal[128];
};
/// As in NCCL 2.17. Later releases read `size` bytes and default the rest.
struct ncclConfig_t {
  static constexpr int kUnset = INT_MIN;
  size_t size = sizeof(ncclConfig_t);
  unsigned magic = 0xcafebeef, version = 21700;
  int blocking = kUnset, cgaClusterSize = kUnset, minCTAs = kUnset,
      maxCTAs = kUnset;
  const char *netName = nullptr;
};

#define MESHATTN_ENUMERATOR(name, value) name = (value),
enum ncclResult_t : unsigned { MESHATTN_NCCL_RESULTS(MESHATTN_ENUMERATOR) };
enum ncclDataType_t : unsigned {
  MESHATTN_NCCL_DATA_TYPES(MESHATTN_ENUMERATOR)
};
enum ncclRedOp_t : unsigned { MESHATTN_NCCL_REDUCTIONS(MESHATTN_ENUMERATOR) };
#undef MESHATTN_ENUMERATOR

/// NCCL's entry points.
struct NcclApi {
// NOLINTBEGIN(bugprone-macro-parentheses)
#define MESHATTN_POINTER(result, name, parameters)                             \
  result(*name) parameters = nullptr;
  // NOLINTEND(bugprone-macro-parentheses)
  MESHATTN_NCCL_FUNCTIONS(MESHATTN_POINTER)
  MESHATTN_NCCL_OPTIONAL_FUNCTIONS(MESHATTN_POINTER)
#undef MESHATTN_POINTER
};

} // namespace meshattn::cuda

#endif // MESHATTN_RUNTIME_CUDA_NCCLAPI_H
