//===- Target.h - What a target must supply -------------------------------===//
//
//   generate   a tile program, the same for every target
//   schedule   its sides and layouts                   Backend::schedule
//   lower      vector, or gpu, nvgpu and nvvm, ops     Schedule::lower
//   convert    the LLVM dialect                        Backend::buildLowering
//   emit       a shared object, or PTX                 Backend::emitImage
//
// Lowering states the machine in the IR, with upstream's attributes, and the
// later steps read it there.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_TARGET_TARGET_H
#define MESHATTN_LIB_TARGET_TARGET_H

#include "Target/Schedule.h"
#include "meshattn/Target/ScheduledKernel.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Pass/PassManager.h"
#include "llvm/Target/TargetMachine.h"

namespace meshattn::kernels {

using MaybeSchedule = llvm::Expected<std::unique_ptr<Schedule>>;

/// Several threads may use one at once.
class Backend {
public:
  static const Backend &of(const Target &target);
  virtual ~Backend() = default;

  /// The schedule that takes any sizes and strides, or why there is none.
  virtual MaybeSchedule schedule(mlir::Attribute work,
                                 const Target &target) const = 0;
  /// Those that are worth timing, the default first, all with the same names.
  virtual std::vector<Tuning> tunings(mlir::Attribute) const { return {}; }
  /// `tuning` has exactly those names, but its values come from a user.
  virtual MaybeSchedule tuned(mlir::Attribute, const Tuning &) const {
    return nullptr;
  }

  /// Adds the entry point of `kernel` to `code`, and states the machine there.
  virtual void
  buildEntry(mlir::ModuleOp code, const ScheduledKernel &kernel,
             const Target &target, Emitter &emit,
             llvm::function_ref<void(const Entry &)> body) const = 0;
  /// Adds the passes that take such a module to the LLVM dialect.
  virtual void buildLowering(mlir::OpPassManager &passes) const = 0;
  /// The shared object or the PTX of a module that has been through those.
  virtual mlir::FailureOr<std::string> emitImage(mlir::ModuleOp code) const = 0;
};

/// Adds the dialects, extensions and translations that kernels need.
void registerKernelDialects(mlir::DialectRegistry &registry);
/// Loads them. A pass may not, so its owner calls this first.
void loadKernelDialects(mlir::MLIRContext *context);
/// Adds the passes that take a tile program to an entry point for `target`.
void buildTileLowering(mlir::OpPassManager &passes, const Target &target);
/// Takes to LLVM's own intrinsics what upstream would take to a library.
void addScalarIntrinsics(const mlir::LLVMTypeConverter &converter,
                         mlir::RewritePatternSet &patterns);
/// Runs `pipeline`, in the syntax of `opt -passes`, then `prepare`, and then
/// the code generator.
std::string
emitMachineCode(llvm::Module &module, llvm::TargetMachine &machine,
                llvm::StringRef pipeline, llvm::CodeGenFileType fileType,
                llvm::function_ref<void(llvm::Module &)> prepare = nullptr);

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_TARGET_TARGET_H
