#include "emulator/ptx/BulkStores.h"

#include "emulator/Failure.h"

#include <cstring>

namespace meshattn::emulator {
namespace {

void land(const BulkStores::Store &store) {
  std::unique_lock lock(atomicsMutex(), std::defer_lock);
  if (store.combine)
    lock.lock();
  for (const Run &run : store.runs)
    if (store.combine)
      combineIntoGlobal(run.global, &store.tile[run.offset], run.size,
                        store.combine, store.element);
    else
      std::memcpy(run.global, &store.tile[run.offset], run.size);
}

uintptr_t startOf(const Run &run) {
  return reinterpret_cast<uintptr_t>(run.global);
}
uintptr_t endOf(const Run &run) { return startOf(run) + run.size; }

} // namespace

Completion BulkStores::join(unsigned thread, unsigned line,
                            const std::function<uint32_t()> &newAgent) {
  auto [entry, isNew] = issuers.try_emplace(thread);
  Issuer &issuer = entry->second;
  if (isNew)
    issuer.agent = newAgent();
  issuer.line = line;
  issuer.lastWithStore = issuer.committed + 1;
  return {issuer.agent, issuer.lastWithStore};
}

void BulkStores::issue(Store store) {
  if (store.runs.empty())
    return;
  std::ranges::sort(store.runs, {}, startOf);
  for (const Store &earlier : stores) {
    // CuTe lets every lane of a warp issue the same copy.
    if (!earlier.combine && !store.combine && earlier.runs == store.runs &&
        earlier.tile == store.tile)
      continue;
    for (const Run &run : store.runs)
      earlier.checkApart(run.global, run.size, store.combine != nullptr);
  }
  stores.push_back(std::move(store));
  // A kernel may never wait for its writes, and each costs time and memory.
  constexpr size_t kMaxStores = 16;
  if (stores.size() > kMaxStores) {
    land(stores.front());
    stores.pop_front();
  }
}

void BulkStores::commit(unsigned thread) {
  if (auto found = issuers.find(thread); found != issuers.end())
    ++found->second.committed;
}

void BulkStores::wait(unsigned thread, uint64_t pending, bool onlyReads,
                      Clock &clock) {
  auto found = issuers.find(thread);
  if (found == issuers.end() || found->second.committed <= pending)
    return;
  Issuer &issuer = found->second;
  auto count = static_cast<uint32_t>(issuer.committed - pending);
  issuer.waitedFor = std::max(issuer.waitedFor, count);
  clock.see({issuer.agent, count});
  if (onlyReads)
    return;
  auto isCovered = [&](const Store &store) {
    return store.completion.agent == issuer.agent &&
           store.completion.count <= count;
  };
  for (const Store &store : stores)
    if (isCovered(store))
      land(store);
  std::erase_if(stores, isCovered);
}

void BulkStores::Store::checkApart(const std::byte *bytes, size_t size,
                                   bool isAtomic) const {
  auto start = reinterpret_cast<uintptr_t>(bytes);
  if ((isAtomic && combine) || start >= endOf(runs.back()) ||
      start + size <= startOf(runs.front()))
    return;
  if (startOf(*std::ranges::upper_bound(runs, start, {}, endOf)) < start + size)
    fail(CUDA_ERROR_LAUNCH_FAILED,
         "global-memory race: the bulk store at PTX line ", line,
         " has not been waited for, or only with .read");
}

void BulkStores::finish() {
  for (const auto &[thread, issuer] : issuers)
    if (issuer.waitedFor < issuer.lastWithStore)
      fail(CUDA_ERROR_LAUNCH_FAILED, "the bulk store at PTX line ", issuer.line,
           " has not been waited for");
  std::ranges::for_each(stores, land);
}

} // namespace meshattn::emulator
