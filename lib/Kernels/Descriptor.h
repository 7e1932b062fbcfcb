//===- Descriptor.h - Reading a small kernel's descriptor -----------------===//
//
// docs/kernel-abi.md gives each kernel's entries and parameters.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_DESCRIPTOR_H
#define MESHATTN_LIB_KERNELS_DESCRIPTOR_H

#include "meshattn/Kernels/Kernel.h"

namespace meshattn::kernels {

using ErrorEmitter = llvm::function_ref<mlir::InFlightDiagnostic()>;

/// A boolean entry that is false if absent. Fails after a diagnostic.
std::optional<bool> readOption(mlir::DictionaryAttr descriptor,
                               llvm::StringRef name, ErrorEmitter emitError);

/// Whether it is f32, f16 or bf16.
bool isKernelFloat(mlir::Type type);
/// The entry `type`, which is such a float, or null after a diagnostic.
mlir::Type readFloatType(mlir::DictionaryAttr descriptor,
                         ErrorEmitter emitError);
/// The entry `type`, which is such a float, i1, i8, i32 or i64. Likewise.
mlir::Type readElementType(mlir::DictionaryAttr descriptor,
                           ErrorEmitter emitError);
/// The entry `unit`, the bytes that a copy moves at once, or 0 after a
/// diagnostic.
unsigned readUnit(mlir::DictionaryAttr descriptor, ErrorEmitter emitError);

using Names = llvm::ArrayRef<llvm::StringRef>;

/// Parameters in calling order. The integers may come in several lists.
std::vector<Parameter> signature(Names inputs, Names outputs, Names integers,
                                 Names moreIntegers = {});

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_DESCRIPTOR_H
