#include "meshattn/Kernels/Target.h"

namespace meshattn::kernels {

llvm::StringRef Target::name() const {
  switch (kind) {
  case Kind::Cpu:
    return "cpu";
  case Kind::Sm80:
    return "sm_80";
  case Kind::Sm90:
    return "sm_90";
  }
  llvm_unreachable("unknown target");
}

} // namespace meshattn::kernels
