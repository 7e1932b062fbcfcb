//===- Target.h - From a kernel's declaration to its image ----------------===//
//
// A kernel is generated, lowered by passes, and emitted. Only the first step is
// told the target: it states it in the IR, with upstream's attributes.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_TARGET_H
#define MESHATTN_LIB_TARGET_TARGET_H

#include "meshattn/Dialect/Kernel/IR/Declaration.h"
#include "mlir/Pass/PassManager.h"

namespace meshattn::kernels {

/// What a family of machines supplies. Several threads may use one at once.
class Backend {
public:
  static const Backend &of(const Target &target);
  virtual ~Backend() = default;

  /// Writes the machine into `code`, where the other two steps read it.
  virtual void stateTarget(mlir::ModuleOp code, const Target &target) const = 0;

  /// Adds the passes that take a kernel's module to the LLVM dialect.
  virtual void buildLowering(mlir::OpPassManager &passes) const = 0;

  /// The shared object or the PTX of a module that has been through those.
  virtual mlir::FailureOr<std::string> emitImage(mlir::ModuleOp code) const = 0;
};

/// The code of the declared kernel, with its machine stated, or null after a
/// diagnostic. The kernels' dialects must be loaded.
mlir::OwningOpRef<mlir::ModuleOp> generateKernel(Declaration op,
                                                 const Target &target);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_TARGET_H
