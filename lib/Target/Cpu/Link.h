//===- Link.h - From an object file to a shared object, in process --------===//

#ifndef MESHATTN_LIB_TARGET_CPU_LINK_H
#define MESHATTN_LIB_TARGET_CPU_LINK_H

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"

#include <string>

namespace meshattn::kernels::cpu {

/// Fails if `object` calls anything that the C library may lack. It may be
/// called from several threads at once.
llvm::Expected<std::string> linkSharedObject(llvm::StringRef object);

} // namespace meshattn::kernels::cpu

#endif // MESHATTN_LIB_TARGET_CPU_LINK_H
