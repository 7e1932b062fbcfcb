//===- Splits.h - How many ways a decode kernel splits its keys -----------===//

#ifndef MESHATTN_KERNELS_SPLITS_H
#define MESHATTN_KERNELS_SPLITS_H

#include <cstdint>

namespace meshattn::kernels {

/// The `splits` to launch a `decode` kernel with, from its local sizes. It is
/// at least 1, and the same on every target. Any other count is also right.
int64_t decodeSplits(int64_t batch, int64_t queries, int64_t heads,
                     int64_t kvHeads, int64_t keys);

} // namespace meshattn::kernels

#endif // MESHATTN_KERNELS_SPLITS_H
