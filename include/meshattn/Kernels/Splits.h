//===- Splits.h - How finely kernels split their work ---------------------===//

#ifndef MESHATTN_KERNELS_SPLITS_H
#define MESHATTN_KERNELS_SPLITS_H

#include <cstdint>

namespace meshattn::kernels {

/// `few_rows` is the faster form of a `matmul` up to this `m`.
constexpr int64_t kFewRows = 8;

/// The `splits` to launch a `decode` kernel with, from its local sizes. It is
/// at least 1, and the same on every target. Any other count is also right.
int64_t decodeSplits(int64_t batch, int64_t queries, int64_t heads,
                     int64_t kvHeads, int64_t keys);

/// Whether a `backward` kernel keeps a GPU busy with just one block for each
/// tile of keys, however many query heads read them.
bool keysFillGpu(int64_t batch, int64_t keys, int64_t kvHeads);

} // namespace meshattn::kernels

#endif // MESHATTN_KERNELS_SPLITS_H
