#include "core/Workspace.h"

#include "core/Session.h"

namespace meshattn::runtime {

Workspace::Claim::Claim(Workspace &owner, uint64_t bytes)
    : owner(owner), bytes(bytes) {
  // Growing by little would leave the heap a hole for each program.
  constexpr uint64_t kMostSpare = 16 << 20;
  if (!owner.shards)
    owner.resize(bytes);
  else if (uint64_t held = owner.shards->bytes; held < bytes)
    owner.resize(std::max(bytes, held + std::min(held / 2, kMostSpare)));
  owner.needs.insert(bytes);
}

Workspace::Claim::~Claim() {
  owner.needs.erase(owner.needs.find(bytes));
  if (owner.needs.empty()) {
    owner.shards.reset();
    return;
  }
  uint64_t most = *owner.needs.rbegin();
  try {
    // Allocating would spoil a capture.
    if (most < owner.shards->bytes / 2 && !owner.session.isCapturing())
      owner.resize(most);
  } catch (const std::exception &) { // NOLINT(bugprone-empty-catch)
    // The larger one still serves.
  }
}

void Workspace::resize(uint64_t bytes) {
  auto resized = std::make_shared<Shards>(session.allocate(bytes));
  session.drain();
  shards = std::move(resized);
}

} // namespace meshattn::runtime
