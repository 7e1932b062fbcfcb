//===- MpiApi.h - The part of MPI that we use -----------------------------===//
//
// As DriverApi.h, for mpi.h. There are two binary interfaces. The types here
// are those of Open MPI 3 to 5, where a handle is the address of a global. In
// MPICH's, which Intel MPI, MVAPICH and Cray MPICH share, it is an int. That
// travels as the low half of the pointer, in a register and in memory alike.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_COMM_MPIAPI_H
#define MESHATTN_RUNTIME_COMM_MPIAPI_H

#include <bit>

/// X(symbol, parameters). Each returns 0 for success.
// clang-format off
#define MESHATTN_MPI_FUNCTIONS(X)                                              \
  X(MPI_Initialized, (int *flag))                                              \
  X(MPI_Finalized, (int *flag))                                                \
  X(MPI_Init_thread, (int *argc, char ***argv, int wanted, int *given))        \
  X(MPI_Query_thread, (int *given))                                            \
  X(MPI_Finalize, ())                                                          \
  X(MPI_Error_string, (int code, char *text, int *length))                     \
  X(MPI_Comm_rank, (Comm comm, int *rank))                                     \
  X(MPI_Comm_size, (Comm comm, int *size))                                     \
  X(MPI_Comm_idup, (Comm comm, Comm *copy, Request *request))                  \
  X(MPI_Comm_set_errhandler, (Comm comm, ErrorHandler handler))                \
  X(MPI_Comm_free, (Comm *comm))                                               \
  X(MPI_Issend, (const void *source, int count, Type type, int peer, int tag,  \
                 Comm comm, Request *request))                                 \
  X(MPI_Irecv, (void *target, int count, Type type, int peer, int tag,         \
                Comm comm, Request *request))                                  \
  X(MPI_Iallgather, (const void *source, int sourceCount, Type sourceType,     \
                     void *target, int targetCount, Type targetType,           \
                     Comm comm, Request *request))                             \
  X(MPI_Test, (Request *request, int *flag, Status *status))                   \
  X(MPI_Cancel, (Request *request))

/// X(type, field, Open MPI's symbol, MPICH's value, the standard's name)
#define MESHATTN_MPI_HANDLES(X)                                                \
  X(Comm, world, ompi_mpi_comm_world, 0x44000000, MPI_COMM_WORLD)              \
  X(Type, byte, ompi_mpi_byte, 0x4c00010d, MPI_BYTE)                           \
  X(ErrorHandler, returnErrors, ompi_mpi_errors_return, 0x54000001,            \
    MPI_ERRORS_RETURN)
// clang-format on

struct ompi_communicator_t;
struct ompi_datatype_t;
struct ompi_errhandler_t;
struct ompi_request_t;
struct ompi_status_public_t;

namespace meshattn::mpi {

using Comm = ompi_communicator_t *;
using Type = ompi_datatype_t *;
using ErrorHandler = ompi_errhandler_t *;
using Request = ompi_request_t *;
using Status = ompi_status_public_t;

static_assert(std::endian::native == std::endian::little);

inline constexpr const char *kLibrary = "libmpi.so.40";
/// The second is Debian's name.
inline constexpr const char *kMpichLibraries[] = {"libmpi.so.12",
                                                  "libmpich.so.12"};
/// MPICH's mpi.h names this, so every library with its interface has it.
inline constexpr const char *kMpichSymbol = "MPIR_Dup_fn";
inline constexpr int kMpichStatusIgnore = 1;
inline constexpr int kThreadSerialized = 2, kMaxErrorString = 1024;

struct Api {
// NOLINTBEGIN(bugprone-macro-parentheses)
#define MESHATTN_POINTER(name, parameters) int(*name) parameters = nullptr;
#define MESHATTN_HANDLE(type, field, ...) type field = nullptr;
  // NOLINTEND(bugprone-macro-parentheses)
  MESHATTN_MPI_FUNCTIONS(MESHATTN_POINTER)
  MESHATTN_MPI_HANDLES(MESHATTN_HANDLE)
#undef MESHATTN_POINTER
#undef MESHATTN_HANDLE
  Status *ignoreStatus = nullptr;
};

} // namespace meshattn::mpi

#endif // MESHATTN_RUNTIME_COMM_MPIAPI_H
