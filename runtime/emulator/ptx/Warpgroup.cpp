#include "emulator/ptx/Warpgroup.h"

#include "emulator/Failure.h"

namespace meshattn::emulator {

void Warpgroup::take(unsigned warp, const Step &step) {
  size_t place = taken[warp % kWarpsPerGroup]++ - dropped;
  if (place == log.size())
    log.push_back(step);
  if (log[place].values != step.values)
    fail(CUDA_ERROR_ILLEGAL_INSTRUCTION,
         "the warpgroup diverges: another of its warps ran PTX line ",
         log[place].line,
         log[place].line == step.line ? " with other operands" : " instead");
  if (std::ranges::min(taken) > dropped) {
    log.pop_front();
    ++dropped;
  }
}

void Warpgroup::checkAllTaken() const {
  if (!log.empty())
    fail(CUDA_ERROR_ILLEGAL_INSTRUCTION,
         "only some warps of a warpgroup ran PTX line ", log.front().line);
}

} // namespace meshattn::emulator
