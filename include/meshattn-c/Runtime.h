//===- Runtime.h - The runtime's C interface ------------------------------===//
//
// An artifact is a compiled program as data. A session is the devices, streams
// and communicator of some ranks. A program is an artifact loaded into a
// session, and a buffer is a global tensor whose shards stay on the session's
// devices. An artifact may have named sizes, such as a batch and a length. One
// program then runs at any: bind the artifact to them, and make buffers for
// that.
//
// - A function that can fail returns a status: null for success. It then leaves
//   its output handle null. Nothing here exits, prints or throws.
// - Every struct starts with its own `size`, and only ever grows at the end.
//   Zero is each field's default, and a null pointer to options means defaults.
// - Handles keep alive what they depend on, so destroy them in any order.
// - Any thread may make any call. Calls on one session take turns, except
//   meshattnSessionCancel.
// - Arrays "by local rank" have an entry for each rank in this process.
// - In an MPI job, every process makes the same calls in the same order to
//   create sessions and programs, run them, get their times and traces, and
//   gather to a root.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_C_RUNTIME_H
#define MESHATTN_C_RUNTIME_H

#include <stddef.h>
#include <stdint.h>

#define MESHATTN_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

//===----------------------------------------------------------------------===//
// Statuses
//===----------------------------------------------------------------------===//

typedef enum MeshAttnCode {
  MeshAttnCodeOk = 0,
  MeshAttnCodeInvalidArgument = 1,
  /// Not an artifact, or a damaged or inconsistent one.
  MeshAttnCodeInvalidArtifact = 2,
  /// Sound, but beyond this runtime, this hardware or a stated limit.
  MeshAttnCodeUnsupported = 3,
  /// A file, driver, library or device is missing.
  MeshAttnCodeUnavailable = 4,
  MeshAttnCodeOutOfMemory = 5,
  MeshAttnCodeDevice = 6,
  MeshAttnCodeCommunication = 7,
  MeshAttnCodeCancelled = 8,
  MeshAttnCodeInternal = 9,
} MeshAttnCode;

typedef struct MeshAttnStatus MeshAttnStatus;

/// For callbacks to report a failure. Copies `message`.
MESHATTN_API MeshAttnStatus *meshattnStatusCreate(MeshAttnCode code,
                                                  const char *message);
MESHATTN_API MeshAttnCode meshattnStatusGetCode(const MeshAttnStatus *status);
/// Valid until the status is destroyed.
MESHATTN_API const char *meshattnStatusGetMessage(const MeshAttnStatus *status);
MESHATTN_API void meshattnStatusDestroy(MeshAttnStatus *status);

//===----------------------------------------------------------------------===//
// Artifacts
//===----------------------------------------------------------------------===//

typedef enum MeshAttnTarget {
  MeshAttnTargetCpu = 0,
  MeshAttnTargetSm80 = 1,
  MeshAttnTargetSm90 = 2,
} MeshAttnTarget;

typedef enum MeshAttnType {
  MeshAttnTypeF32 = 0,
  MeshAttnTypeF16 = 1,
  MeshAttnTypeBF16 = 2,
  MeshAttnTypeI32 = 3,
  /// One byte, 0 or 1.
  MeshAttnTypeBool = 4,
  MeshAttnTypeI8 = 5,
  MeshAttnTypeI64 = 6,
  /// A float of one byte with no infinity, whose largest is 448.
  MeshAttnTypeF8E4M3FN = 7,
  MeshAttnTypeF64 = 8,
} MeshAttnType;

typedef enum MeshAttnOrder {
  MeshAttnOrderContiguous = 0,
  MeshAttnOrderZigzag = 1,
  MeshAttnOrderStriped = 2,
  /// Slots are dealt out as contiguous items are, and slot s holds the token
  /// `layout[row, s]`. The row is the tensor's index in its first dimension,
  /// unless the layout has just one. See `layoutArgument`.
  MeshAttnOrderBalanced = 3,
} MeshAttnOrder;

typedef struct MeshAttnArtifact MeshAttnArtifact;
/// An argument or result: a type, a shape and a sharding. Its artifact owns it.
typedef struct MeshAttnTensor MeshAttnTensor;

/// Pointers are valid as long as the artifact. Its tensors and workspace are
/// for `sizes`.
typedef struct MeshAttnArtifactInfo {
  size_t size;
  MeshAttnTarget target;
  int32_t rankCount;
  /// Ranks are row-major over the axes.
  size_t axisCount;
  const char *const *axisNames;
  const int32_t *axisSizes;
  size_t argumentCount;
  const MeshAttnTensor *const *arguments;
  size_t resultCount;
  const MeshAttnTensor *const *results;
  /// For each rank.
  uint64_t workspaceBytes;
  /// Of the global program, at its typical sizes.
  double flops;
  const char *plan;
  size_t sizeCount;
  const char *const *sizeNames;
  /// Those that it was bound to, or else the typical ones, which it was planned
  /// for.
  const int64_t *sizes;
  /// The argument that orders balanced dimensions, or -1. It is i32[rows,
  /// tokens], with a permutation of the tokens in each row.
  int64_t layoutArgument;
} MeshAttnArtifactInfo;

/// Pointers are valid as long as the artifact.
typedef struct MeshAttnTensorInfo {
  size_t size;
  const char *name;
  MeshAttnType type;
  /// For a result, the argument whose buffer it is left in; otherwise -1.
  int32_t alias;
  size_t dimensionCount;
  const int64_t *shape;
  /// The same on every rank. A shard is dense and row-major.
  const int64_t *shardShape;
  const MeshAttnOrder *orders;
  uint64_t elementBytes;
  uint64_t shardBytes;
  /// Type, shape and sharding, for people.
  const char *description;
  /// For people: how each dimension follows from the named sizes, as in
  /// "tokens", or null for one that is fixed.
  const char *const *dimensionNames;
} MeshAttnTensorInfo;

/// Stands for a named size's value.
typedef enum MeshAttnSizeSource {
  /// Some dimension must show it.
  MeshAttnSizeFromShapes = -1,
  /// If none does, it is the typical one.
  MeshAttnSizeOrTypical = -2,
} MeshAttnSizeSource;

/// Copies and validates an artifact. Runs none of its code.
MESHATTN_API MeshAttnStatus *meshattnArtifactLoad(const void *bytes,
                                                  size_t size,
                                                  MeshAttnArtifact **artifact);
MESHATTN_API MeshAttnStatus *
meshattnArtifactLoadFile(const char *path, MeshAttnArtifact **artifact);
MESHATTN_API MeshAttnStatus *
meshattnArtifactGetInfo(const MeshAttnArtifact *artifact,
                        MeshAttnArtifactInfo *info);
/// Gives the same artifact at other sizes, with no copy of its code. `shapes`
/// has each argument's global shape, or null where that is left open. `sizes`
/// has a value or a MeshAttnSizeSource for each name. Either array may be null.
/// Fails if they disagree, or the program cannot take them.
MESHATTN_API MeshAttnStatus *
meshattnArtifactBind(const MeshAttnArtifact *artifact,
                     const int64_t *const *shapes, const int64_t *sizes,
                     MeshAttnArtifact **bound);
MESHATTN_API void meshattnArtifactDestroy(MeshAttnArtifact *artifact);

MESHATTN_API MeshAttnStatus *meshattnTensorGetInfo(const MeshAttnTensor *tensor,
                                                   MeshAttnTensorInfo *info);
/// Writes the global index of each of the `shardShape[dimension]` items that
/// `rank` holds, or -1 for padding. Fails for a balanced dimension.
MESHATTN_API MeshAttnStatus *
meshattnTensorGetIndices(const MeshAttnTensor *tensor, int32_t rank,
                         size_t dimension, int64_t *indices);
/// The same for piece `piece` of any `size` items that are cut into
/// `pieceCount`.
/// `*count` is set to how many each piece has room for. `indices` may be null.
MESHATTN_API MeshAttnStatus *
meshattnOrderGetIndices(MeshAttnOrder order, int64_t size, int32_t pieceCount,
                        int32_t piece, int64_t *count, int64_t *indices);

/// An axis of a mesh, or a factor of one. A rank lies at `rank / stride %
/// size`.
typedef struct MeshAttnDigit {
  int32_t stride;
  int32_t size;
} MeshAttnDigit;

/// A group is the ranks that differ only in these digits, major first. Writes
/// all `rankCount` ranks, group after group, each in member order.
MESHATTN_API MeshAttnStatus *
meshattnDigitsGetGroups(const MeshAttnDigit *digits, size_t digitCount,
                        int32_t rankCount, int32_t *ranks);

//===----------------------------------------------------------------------===//
// The caller's own communicator
//===----------------------------------------------------------------------===//

/// With buffers seen as equal pieces in member order:
typedef enum MeshAttnCollectiveKind {
  /// Target piece i is member i's source.
  MeshAttnCollectiveAllGather = 0,
  /// The target is the reduction of all sources.
  MeshAttnCollectiveAllReduce = 1,
  /// Member i's target is the reduction of all sources' piece i.
  MeshAttnCollectiveReduceScatter = 2,
  /// Member i's target piece j is member j's source piece i.
  MeshAttnCollectiveAllToAll = 3,
  /// The source goes to rank `sendTo`; the target comes from `receiveFrom`.
  MeshAttnCollectivePermute = 4,
} MeshAttnCollectiveKind;

typedef enum MeshAttnReduction {
  MeshAttnReductionSum = 0,
  MeshAttnReductionMax = 1,
} MeshAttnReduction;

/// One rank's part in a collective.
typedef struct MeshAttnCollective {
  size_t size;
  MeshAttnCollectiveKind kind;
  MeshAttnType type;
  MeshAttnReduction reduction;
  int32_t rank;
  /// The group's ranks in member order, not always increasing.
  const int32_t *members;
  int32_t memberCount;
  /// `members[memberIndex]` is `rank`.
  int32_t memberIndex;
  /// For a permute: ranks, or -1 for none.
  int32_t sendTo;
  int32_t receiveFrom;
  const void *source;
  uint64_t sourceBytes;
  void *target;
  uint64_t targetBytes;
  /// The CUstream to issue on; null on the CPU.
  void *stream;
  /// 0 for the compute stream, 1 for the transfer stream.
  int32_t streamIndex;
  /// How many more calls of its batch come next on this stream: permutes, and
  /// all-to-alls with counts. None of a batch needs another, so the callback
  /// may keep them until the last and start them together. Only then do they
  /// all overlap a GPU's next kernel.
  int64_t followers;
  /// Null, except for an all-to-all with counts outside a CUDA graph's capture.
  /// By member: how many bytes, at the start of its piece, need go to it and
  /// come from it. The rest may move too. Valid until the batch's last call
  /// returns.
  const uint64_t *sendBytes, *receiveBytes;
} MeshAttnCollective;

typedef struct MeshAttnCommunicatorCallbacks {
  size_t size;
  void *context;
  /// On the CPU, completes the collective; on CUDA, issues it. Local ranks call
  /// it at the same time, and on the CPU so may one rank's two streams.
  MeshAttnStatus *(*collective)(void *context,
                                const MeshAttnCollective *collective);
  /// Optional. Called from any thread when a run fails or is cancelled, to make
  /// blocked calls of `collective` return.
  void (*interrupt)(void *context);
} MeshAttnCommunicatorCallbacks;

//===----------------------------------------------------------------------===//
// Sessions
//===----------------------------------------------------------------------===//

typedef enum MeshAttnDeviceKind {
  MeshAttnDeviceCpu = 0,
  MeshAttnDeviceCuda = 1,
  /// The CUDA code path, on the emulator that lies beside this library.
  MeshAttnDeviceEmulatedCuda = 2,
} MeshAttnDeviceKind;

typedef enum MeshAttnCommunicatorKind {
  /// The callbacks if given; in an MPI job, MPI on the CPU and NCCL on GPUs;
  /// NCCL for several ranks that each have a GPU; otherwise in-process.
  MeshAttnCommunicatorAuto = 0,
  MeshAttnCommunicatorInProcess = 1,
  MeshAttnCommunicatorNccl = 2,
  MeshAttnCommunicatorCaller = 3,
  /// For the CPU. Implies `mpiJob`.
  MeshAttnCommunicatorMpi = 4,
} MeshAttnCommunicatorKind;

typedef struct MeshAttnSession MeshAttnSession;

/// Calls `body(data)` on from 1 to `threads` threads, and returns when all
/// have. `flags` is 0. OpenMP's GOMP_parallel is such a function.
typedef void (*MeshAttnParallel)(void (*body)(void *), void *data,
                                 unsigned threads, unsigned flags);

typedef struct MeshAttnSessionOptions {
  size_t size;
  MeshAttnDeviceKind device;
  MeshAttnCommunicatorKind communicator;
  /// Ranks in all processes; one by default.
  int32_t rankCount;
  /// The ranks in this process; by default all from `firstRank` on.
  int32_t firstRank;
  int32_t localRankCount;
  /// Threads that run CPU kernels; by default one for each allowed core, or
  /// in an MPI job this process's share of them.
  int32_t threadCount;
  /// CUDA device ordinals by local rank; by default ranks take GPUs in turn.
  const int32_t *deviceOrdinals;
  const MeshAttnCommunicatorCallbacks *callbacks;
  /// How long a rank waits for others while nothing moves; by default
  /// MESHATTN_TIMEOUT, or else 300. The caller's callbacks keep their own time.
  double timeoutSeconds;
  /// Nonzero: each process of the MPI job is one rank. MPI is started, and
  /// ended at exit, unless the caller has started it.
  uint64_t mpiJob;
  /// Points to an MPI_Comm to use for MPI_COMM_WORLD. Implies `mpiJob`.
  const void *mpiCommunicator;
  /// How many multiprocessors a persistent kernel leaves to the permutes that
  /// run beside it; negative for none. By default
  /// MESHATTN_SPARE_MULTIPROCESSORS, or else 16, or 0 in process. With NCCL it
  /// is rounded down to a power of two up to 32, and is all that they take.
  int64_t spareMultiprocessors;
  /// In a session of one rank, CPU kernels run on these threads in place of its
  /// own, which a host's that spin would compete with.
  MeshAttnParallel parallel;
} MeshAttnSessionOptions;

/// Pointers are valid as long as the session.
typedef struct MeshAttnSessionInfo {
  size_t size;
  /// Never MeshAttnCommunicatorAuto.
  MeshAttnCommunicatorKind communicator;
  int32_t localRankCount;
  const char *communicatorName;
  /// Of the first local rank.
  const char *deviceName;
  int32_t firstRank;
  /// What to compile for: sm_90 on Hopper, sm_80 on any other GPU of compute
  /// capability 8.0 or later, and otherwise the CPU.
  MeshAttnTarget bestTarget;
} MeshAttnSessionInfo;

MESHATTN_API MeshAttnStatus *
meshattnSessionCreate(const MeshAttnSessionOptions *options,
                      MeshAttnSession **session);
MESHATTN_API MeshAttnStatus *
meshattnSessionGetInfo(const MeshAttnSession *session,
                       MeshAttnSessionInfo *info);
/// Sends later work to the caller's CUstreams, by local rank, or with a null
/// array back to the session's own. The caller orders the old and the new.
/// CU_STREAM_PER_THREAD is refused if there are several local ranks.
MESHATTN_API MeshAttnStatus *meshattnSessionSetStreams(MeshAttnSession *session,
                                                       void *const *streams);
/// Waits for all work issued so far, and reports its failure.
MESHATTN_API MeshAttnStatus *
meshattnSessionSynchronize(MeshAttnSession *session);
/// Makes the run or wait in progress, if any, return MeshAttnCodeCancelled.
/// What it was writing is undefined. The session stays usable, unless it uses
/// NCCL or MPI. Not for signal handlers.
MESHATTN_API void meshattnSessionCancel(MeshAttnSession *session);
/// What `rank` has sent to other ranks in all runs so far.
MESHATTN_API MeshAttnStatus *
meshattnSessionGetBytesSent(MeshAttnSession *session, int32_t rank,
                            uint64_t *bytes);
/// Fails unless every local rank could be given `bytesPerRank` more, and the
/// host `hostBytes` besides.
MESHATTN_API MeshAttnStatus *
meshattnSessionCheckMemory(MeshAttnSession *session, uint64_t bytesPerRank,
                           uint64_t hostBytes);
MESHATTN_API void meshattnSessionDestroy(MeshAttnSession *session);

//===----------------------------------------------------------------------===//
// Buffers
//===----------------------------------------------------------------------===//

/// Fits any argument or result with the same type, shape and sharding.
typedef struct MeshAttnBuffer MeshAttnBuffer;

/// Allocates shards, with undefined contents.
MESHATTN_API MeshAttnStatus *meshattnBufferCreate(MeshAttnSession *session,
                                                  const MeshAttnTensor *tensor,
                                                  MeshAttnBuffer **buffer);
/// Uses the caller's device memory, by local rank, aligned to 16 bytes.
MESHATTN_API MeshAttnStatus *meshattnBufferWrap(MeshAttnSession *session,
                                                const MeshAttnTensor *tensor,
                                                void *const *shards,
                                                MeshAttnBuffer **buffer);
MESHATTN_API MeshAttnStatus *
meshattnBufferGetShard(const MeshAttnBuffer *buffer, int32_t rank,
                       void **shard);
/// Says which layout the slots of a balanced buffer are in, and moves nothing.
/// It must have one to be scattered or gathered. `layout` was made for a layout
/// argument and scattered; later changes to it do not reach `buffer`. Has no
/// effect on a buffer with no balanced dimension.
MESHATTN_API MeshAttnStatus *
meshattnBufferSetLayout(MeshAttnBuffer *buffer, const MeshAttnBuffer *layout);
/// Sets every byte, which suits any layout. Later scatters write `byte`, not 0,
/// to padding.
MESHATTN_API MeshAttnStatus *meshattnBufferFill(MeshAttnBuffer *buffer,
                                                uint8_t byte);
/// Copies the local ranks' parts of a global host tensor in natural order, and
/// returns when that is done. `byteStrides` may be zero or negative; a null
/// array means dense and row-major. A buffer that was made for a layout
/// argument reads the whole tensor, and fails unless each row is a permutation.
MESHATTN_API MeshAttnStatus *meshattnBufferScatter(MeshAttnBuffer *buffer,
                                                   const void *host,
                                                   const int64_t *byteStrides);
/// The inverse, after earlier runs have finished.
MESHATTN_API MeshAttnStatus *meshattnBufferGather(MeshAttnBuffer *buffer,
                                                  void *host,
                                                  const int64_t *byteStrides);
/// Writes to `target` the `bytes` that a host tensor would have at `offset`.
typedef MeshAttnStatus *(*MeshAttnReader)(void *context, int64_t offset,
                                          int64_t bytes, void *target);
/// Scatters a tensor that need not exist: `read` is asked for just the elements
/// of the local ranks, or all of a layout's, a run at a time.
MESHATTN_API MeshAttnStatus *
meshattnBufferScatterFrom(MeshAttnBuffer *buffer, MeshAttnReader read,
                          void *context, const int64_t *byteStrides);
/// Gathers the parts of all ranks in the process that has rank `root`. The
/// others of an MPI job ignore `host`.
MESHATTN_API MeshAttnStatus *meshattnBufferGatherTo(MeshAttnBuffer *buffer,
                                                    int32_t root, void *host,
                                                    const int64_t *byteStrides);
/// Copies a box of `extents` elements from one place in the global tensor to
/// another, after earlier runs and before later ones. Each array has an entry
/// for each dimension, and where `from` and `to` differ the extent is 1. Only
/// what changes rank passes through the host. The buffer is not balanced, and
/// all its ranks are local.
MESHATTN_API MeshAttnStatus *meshattnBufferCopyWithin(MeshAttnBuffer *buffer,
                                                      const int64_t *from,
                                                      const int64_t *to,
                                                      const int64_t *extents);
/// Waits for work in flight if the buffer owns its memory.
MESHATTN_API void meshattnBufferDestroy(MeshAttnBuffer *buffer);

//===----------------------------------------------------------------------===//
// Programs
//===----------------------------------------------------------------------===//

typedef struct MeshAttnProgram MeshAttnProgram;

typedef struct MeshAttnProgramOptions {
  size_t size;
  /// Nonzero: allocate no workspace, as every run brings its own.
  uint64_t callerWorkspace;
} MeshAttnProgramOptions;

typedef enum MeshAttnRunFlag {
  /// For meshattnProgramGetSeconds.
  MeshAttnRunTime = 1,
  /// For meshattnProgramGetTrace, and the time too.
  MeshAttnRunTrace = 2,
  /// Starts the workspace and unaliased results as 0xFF bytes, which are NaNs.
  MeshAttnRunPoison = 4,
} MeshAttnRunFlag;

typedef struct MeshAttnRunOptions {
  size_t size;
  /// MeshAttnRunFlag bits.
  uint64_t flags;
  /// By local rank: device memory, aligned to 16 bytes.
  void *const *workspaces;
  /// The size of each of those; by default the `workspaceBytes` of the artifact
  /// that the program was created from.
  uint64_t workspaceBytes;
  /// As for meshattnArtifactBind. By default the buffers' shapes show them all.
  const int64_t *sizes;
  /// In place of `workspaces`: called for each local rank, on the caller's
  /// thread, once the sizes are known, unless they need no workspace.
  MeshAttnStatus *(*allocateWorkspace)(void *context, int32_t rank,
                                       uint64_t bytes, void **workspace);
  void *context;
} MeshAttnRunOptions;

/// Loads the artifact's native code: trust it as you would a shared library.
/// The program runs at any sizes. If the artifact is bound, a workspace for its
/// sizes is allocated now.
MESHATTN_API MeshAttnStatus *meshattnProgramCreate(
    MeshAttnSession *session, const MeshAttnArtifact *artifact,
    const MeshAttnProgramOptions *options, MeshAttnProgram **program);
/// On the CPU, returns when the work is done. On CUDA, returns when it is
/// issued, and neither allocates device memory nor synchronises, unless new
/// sizes outgrow the workspace. NCCL may do both in the first run at some
/// sizes, and an all-to-all with counts waits for them. A result that aliases
/// an argument is given as that argument's buffer, or as null. Balanced
/// arguments must be in the layout that the layout argument holds, and balanced
/// results are given it.
MESHATTN_API MeshAttnStatus *
meshattnProgramRun(MeshAttnProgram *program, MeshAttnBuffer *const *arguments,
                   size_t argumentCount, MeshAttnBuffer *const *results,
                   size_t resultCount, const MeshAttnRunOptions *options);
/// The same on the caller's device memory, aligned to 16 bytes: the shards of
/// each argument and then of each result, by local rank. They show no shape, so
/// the options give every named size. Nor is a layout checked: the caller must
/// see that it is sound, and that all ranks and balanced shards have the same.
MESHATTN_API MeshAttnStatus *
meshattnProgramRunShards(MeshAttnProgram *program, void *const *shards,
                         size_t shardCount, const MeshAttnRunOptions *options);
/// Waits for the latest run, which was timed, and gives its time on the
/// devices.
MESHATTN_API MeshAttnStatus *meshattnProgramGetSeconds(MeshAttnProgram *program,
                                                       double *seconds);
/// Waits for the latest run, which was traced, and gives its Perfetto JSON,
/// valid until the next call on the program. In an MPI job rank 0 gets every
/// rank's events, and the others their own.
MESHATTN_API MeshAttnStatus *meshattnProgramGetTrace(MeshAttnProgram *program,
                                                     const char **json);
MESHATTN_API void meshattnProgramDestroy(MeshAttnProgram *program);

//===----------------------------------------------------------------------===//
// XLA
//===----------------------------------------------------------------------===//

/// Keeps an artifact that has no collective, until it is released, for calls
/// whose attribute `step` is `name`. Their attribute `sizes` has its named
/// sizes. A name stays with its first artifact.
MESHATTN_API MeshAttnStatus *
meshattnXlaRegisterStep(const char *name, const MeshAttnArtifact *artifact);
/// Undoes one registration. XLA's executables keep the steps that they call.
MESHATTN_API MeshAttnStatus *meshattnXlaReleaseStep(const char *name);
/// Gives the XLA_FFI_Handler that runs such steps on a kind of device. Register
/// it for the instantiate, initialize and execute stages.
MESHATTN_API MeshAttnStatus *meshattnXlaGetHandler(MeshAttnDeviceKind device,
                                                   void **handler);

#ifdef __cplusplus
}
#endif

#endif // MESHATTN_C_RUNTIME_H
