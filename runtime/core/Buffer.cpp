#include "core/Buffer.h"

#include "core/Error.h"

#include <cstring>

namespace meshattn::runtime {

std::byte *checkAddress(void *address, uint64_t bytes, const char *what) {
  require(address || bytes == 0, what, " is null");
  require(reinterpret_cast<uintptr_t>(address) % 16 == 0, what, " at ", address,
          " is not aligned to 16 bytes");
  return static_cast<std::byte *>(address);
}

Buffer::Buffer(std::shared_ptr<Session> owner, Layout shape,
               void *const *callers)
    : session(std::move(owner)), layout(std::move(shape)),
      shardBytes(layout.shardBytes()) {
  require(layout.rankCount == session->rankCount(), "the tensor is for ",
          layout.rankCount, " ranks, but the session has ",
          session->rankCount());
  if (!callers) {
    auto lock = session->lock();
    owned = session->allocate(shardBytes);
  }
  for (size_t i = 0; i < session->ranks().size(); ++i)
    shards.push_back(callers ? checkAddress(callers[i], shardBytes, "a shard")
                             : owned.memory[i].get());
}

Buffer::~Buffer() {
  if (owned.memory.empty())
    return;
  auto lock = session->lock();
  session->drain();
}

void Buffer::fill(uint8_t byte) {
  auto lock = session->lock();
  padding = byte;
  if (shardBytes == 0)
    return;
  session->markBusy();
  for (size_t i = 0; i < shards.size(); ++i)
    session->ranks()[i].streams[kCompute]->fill(shards[i], byte, shardBytes);
}

void Buffer::scatter(const void *host, const int64_t *strides) {
  if (shardBytes == 0)
    return;
  require(host != nullptr, "the host tensor is null");
  auto lock = session->lock();
  session->synchronize();
  for (size_t i = 0; i < shards.size(); ++i) {
    const Rank &rank = session->ranks()[i];
    rank.streams[kCompute]->upload(shards[i], shardBytes, [&](void *shard) {
      if (layout.hasPadding())
        std::memset(shard, padding, shardBytes);
      layout.pack(rank.number, host, strides, shard);
    });
  }
}

void Buffer::gather(void *host, const int64_t *strides) {
  auto lock = session->lock();
  session->synchronize();
  if (shardBytes == 0)
    return;
  require(host != nullptr, "the host tensor is null");
  // Of the ranks that hold the same items, the first is read.
  std::set<int> piecesRead;
  for (size_t i = 0; i < shards.size(); ++i) {
    const Rank &rank = session->ranks()[i];
    int piece = 0;
    for (const Dimension &dimension : layout.dimensions)
      piece = piece * dimension.digits.count() +
              dimension.digits.valueAt(rank.number);
    if (piecesRead.insert(piece).second)
      rank.streams[kCompute]->download(
          shards[i], shardBytes, [&](const void *shard) {
            layout.unpack(rank.number, shard, host, strides);
          });
  }
}

} // namespace meshattn::runtime
