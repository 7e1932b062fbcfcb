#include "format/Container.h"

#include <algorithm>
#include <cstring>

#define XXH_INLINE_ALL
#define XXH_NO_XXH3
#include <xxhash.h>

namespace meshattn::format {

uint64_t checksum(std::span<const uint8_t> payload) {
  return XXH64(payload.data(), payload.size(), 0);
}

std::vector<uint8_t> seal(std::span<const uint8_t> payload) {
  Header header{.payloadBytes = payload.size(), .checksum = checksum(payload)};
  std::vector<uint8_t> bytes(sizeof header + payload.size());
  std::memcpy(bytes.data(), &header, sizeof header);
  std::ranges::copy(payload, bytes.data() + sizeof header);
  return bytes;
}

} // namespace meshattn::format
