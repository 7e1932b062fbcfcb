//===- Host.h - What this machine allows the process ----------------------===//
//
// Linux grants memory that it does not have and kills the process that touches
// it, so large requests are compared with what is available first.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_CPU_HOST_H
#define MESHATTN_RUNTIME_CPU_HOST_H

#include <string_view>

namespace meshattn::runtime {

/// Fails if `bytes` more would exceed the free memory or a cgroup's limit.
void checkHostMemory(double bytes);

int allowedCores();

/// These use LLVM's names.
std::string_view hostArchitecture();
bool hostHasFeature(std::string_view feature);

} // namespace meshattn::runtime

#endif // MESHATTN_RUNTIME_CPU_HOST_H
