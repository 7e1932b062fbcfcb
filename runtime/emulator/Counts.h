// What the emulator has run since the process began, or since the last reset.
// A test uses these to show which path gave a result. The functions are
// exported from the library with C linkage.

#ifndef MESHATTN_RUNTIME_EMULATOR_COUNTS_H
#define MESHATTN_RUNTIME_EMULATOR_COUNTS_H

#include <cstdint>

#pragma GCC visibility push(default)
extern "C" {

/// How often a warp ran an instruction whose opcode, with its modifiers, starts
/// with `prefix`, such as "mma.sync".
uint64_t meshattnEmulatorInstructionCount(const char *prefix);
/// How many launches have run of kernels whose name starts with `prefix`.
uint64_t meshattnEmulatorLaunchCount(const char *prefix);
/// How many NCCL calls, over all ranks, have a name that starts with `prefix`.
uint64_t meshattnEmulatorNcclCount(const char *prefix);
/// How many NCCL groups, one for each rank in each, have a description that
/// starts with `prefix`.
uint64_t meshattnEmulatorGroupCount(const char *prefix);
/// All counts as JSON. The text lasts until this thread's next call.
const char *meshattnEmulatorReport();
void meshattnEmulatorResetCounts();
}
#pragma GCC visibility pop

#endif // MESHATTN_RUNTIME_EMULATOR_COUNTS_H
