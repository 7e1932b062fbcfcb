#include "emulator/ptx/RegisterWatch.h"

#include "emulator/ptx/Warp.h"

#include <unordered_map>
#include <unordered_set>

namespace meshattn::emulator {
namespace {

/// The offsets of wgmma's registers, and of all that moves link with them.
std::unordered_set<uint32_t> findWatched(std::span<const RegisterUse> uses) {
  std::unordered_map<uint32_t, std::vector<uint32_t>> links;
  std::vector<uint32_t> found;
  for (const RegisterUse &use : uses) {
    if (use.role == RegisterUse::Product)
      for (Reg reg : use.writes)
        found.push_back(reg.offset);
    if (use.role == RegisterUse::Move && !use.reads.empty()) {
      links[use.reads[0].offset].push_back(use.writes[0].offset);
      links[use.writes[0].offset].push_back(use.reads[0].offset);
    }
  }
  std::unordered_set<uint32_t> watched;
  while (!found.empty()) {
    uint32_t offset = found.back();
    found.pop_back();
    if (watched.insert(offset).second)
      found.insert(found.end(), links[offset].begin(), links[offset].end());
  }
  return watched;
}

} // namespace

void watchRegisters(Kernel &kernel, std::span<const RegisterUse> uses) {
  std::unordered_set<uint32_t> watched = findWatched(uses);
  kernel.usesWgmma = !watched.empty();
  auto isIgnored = [&](Reg reg) { return !watched.contains(reg.offset); };
  for (size_t at = 0; kernel.usesWgmma && at < uses.size(); ++at) {
    RegisterUse use = uses[at];
    std::erase_if(use.reads, isIgnored);
    std::erase_if(use.writes, isIgnored);
    if (use.role == RegisterUse::Product ||
        (use.reads.empty() && use.writes.empty()))
      continue;
    Action &action = kernel.code[at].action;
    action = [use, line = kernel.lines[at].number,
              inner = std::move(action)](Warp &warp, LaneMask lanes) {
      if (use.role == RegisterUse::Move && lanes == kAllLanes) {
        warp.watch.rename(use.writes[0], use.reads.empty()
                                             ? std::nullopt
                                             : std::optional(use.reads[0]));
      } else {
        for (Reg reg : use.reads)
          warp.watch.read(reg, line);
        for (Reg reg : use.writes)
          warp.watch.write(reg, line);
      }
      inner(warp, lanes);
    };
  }
}

void RegisterWatch::reset(const Kernel &kernel) {
  *this = {};
  if (kernel.usesWgmma)
    states.resize(kernel.registerBytes / (4 * kLanes));
}

void RegisterWatch::checkIdle(const State &state) const {
  if (state.group > finished)
    fail(CUDA_ERROR_LAUNCH_FAILED, "a register is ",
         state.length ? "the accumulator" : "an operand",
         " of the wgmma at PTX line ", state.access.line,
         ", which has not been waited for");
}

void RegisterWatch::checkFenced(const State &state) const {
  if (state.access.fence > fences)
    fail(CUDA_ERROR_LAUNCH_FAILED,
         "no wgmma.fence follows the access to one of "
         "this wgmma's registers at PTX line ",
         state.access.line);
}

void RegisterWatch::read(Reg reg, unsigned line) {
  State &now = state(reg);
  checkIdle(now);
  now = {.access = {fences + 1, line}, .write = now.write};
}

void RegisterWatch::write(Reg reg, unsigned line) {
  State &now = state(reg);
  checkIdle(now);
  now = {.access = {fences + 1, line}, .write = {fences + 1, line}};
}

void RegisterWatch::rename(Reg target, std::optional<Reg> source) {
  State next = source ? state(*source) : State();
  if (next.group <= finished)
    checkIdle(state(target));
  // Whoever read the source did not touch the copy.
  if (!next.group)
    next.access = next.write;
  state(target) = next;
}

void RegisterWatch::multiply(std::span<const Reg> accumulator,
                             std::span<const Reg> a, unsigned line) {
  if (!fences)
    fail(CUDA_ERROR_LAUNCH_FAILED, "no wgmma.fence precedes the first wgmma");
  lastGroup = openGroup();
  lastLine = line;
  auto take = [&](std::span<const Reg> regs, uint16_t length) {
    for (Reg reg : regs) {
      State &now = state(reg);
      if (!now.group || now.length != length) {
        checkIdle(now);
        checkFenced(now);
      }
      now = {{fences + 1, line}, {fences + 1, line}, lastGroup, length};
    }
  };
  take(a, 0);
  take(accumulator, accumulator.size());
}

void RegisterWatch::wait(uint64_t pending) {
  if (committed > pending)
    finished = std::max<uint32_t>(finished, committed - pending);
}

void RegisterWatch::checkAllWaitedFor() const {
  if (lastGroup > finished)
    fail(CUDA_ERROR_LAUNCH_FAILED, "the wgmma at PTX line ", lastLine,
         " has not been waited for");
}

} // namespace meshattn::emulator
