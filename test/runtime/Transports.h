//===- Transports.h - What an embedder brings to a session ----------------===//
//
// Its own collectives, or its own MPI communicator.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_TEST_RUNTIME_TRANSPORTS_H
#define MESHATTN_TEST_RUNTIME_TRANSPORTS_H

#include "meshattn-c/Runtime.h"

namespace meshattn::test {

/// Collectives on f32 among the CPU ranks of a process. They buffer nothing: a
/// call returns only when its source has been read.
const MeshAttnCommunicatorCallbacks *unbufferedCallbacks();

bool isLaunched();
/// Under mpirun, an MPI_Comm of the first `count` processes, or null in others.
const void *firstProcesses(int count);

} // namespace meshattn::test

#endif // MESHATTN_TEST_RUNTIME_TRANSPORTS_H
