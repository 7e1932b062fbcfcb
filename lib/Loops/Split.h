//===- Split.h - Bounding the code of one nest ----------------------------===//

#ifndef MESHATTN_LIB_LOOPS_SPLIT_H
#define MESHATTN_LIB_LOOPS_SPLIT_H

#include "meshattn/Loops/Nest.h"

namespace meshattn::loops {

/// Bounds on the buffers and the scalar ops that are brought into one nest.
/// LLVM's time and stack grow faster than a kernel's code.
constexpr size_t kMostInputs = 16;
constexpr size_t kMostOps = 512;

/// If the nest is too large for one kernel, gives its uses the last of several
/// that are within those bounds.
void splitIfLarge(const Nest &nest);

} // namespace meshattn::loops

#endif // MESHATTN_LIB_LOOPS_SPLIT_H
