//===- MpiApi.h - The part of Open MPI that we use ------------------------===//
//
// As DriverApi.h, for mpi.h. MPI libraries share no binary interface; this is
// that of Open MPI 3 to 5, where a handle is the address of a global.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_COMM_MPIAPI_H
#define MESHATTN_RUNTIME_COMM_MPIAPI_H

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

/// X(type, field, symbol, the standard's name)
#define MESHATTN_MPI_HANDLES(X)                                                \
  X(Comm, world, ompi_mpi_comm_world, MPI_COMM_WORLD)                          \
  X(Type, byte, ompi_mpi_byte, MPI_BYTE)                                       \
  X(ErrorHandler, returnErrors, ompi_mpi_errors_return, MPI_ERRORS_RETURN)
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

inline constexpr const char *kLibrary = "libmpi.so.40";
inline constexpr int kThreadSerialized = 2, kMaxErrorString = 256;

struct Api {
// NOLINTBEGIN(bugprone-macro-parentheses)
#define MESHATTN_POINTER(name, parameters) int(*name) parameters = nullptr;
#define MESHATTN_HANDLE(type, field, symbol, standard) type field = nullptr;
  // NOLINTEND(bugprone-macro-parentheses)
  MESHATTN_MPI_FUNCTIONS(MESHATTN_POINTER)
  MESHATTN_MPI_HANDLES(MESHATTN_HANDLE)
#undef MESHATTN_POINTER
#undef MESHATTN_HANDLE
};

} // namespace meshattn::mpi

#endif // MESHATTN_RUNTIME_COMM_MPIAPI_H
