//===- Emit.h - Writing a program as an artifact --------------------------===//

#ifndef MESHATTN_ARTIFACT_EMIT_H
#define MESHATTN_ARTIFACT_EMIT_H

#include "meshattn/Dialect/Spmd/IR/Sharding.h"
#include "meshattn/Kernels/Target.h"
#include "meshattn/Planner/Plan.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "llvm/ADT/StringMap.h"

namespace meshattn {

/// Whether an artifact can hold tensors of this element type.
bool isArtifactElementType(mlir::Type type);

/// The whole of an argument or result of a per-device function, from its type
/// and attributes there, and the sharding of each of its dimensions.
std::pair<mlir::ShapedType, spmd::Sharding>
globalTensor(const spmd::Mesh &mesh, mlir::Type local,
             mlir::DictionaryAttr attributes);

/// Returns the bytes of the artifact for `entry`, a per-device function on
/// planned buffers. `images` holds the image of each kernel, by symbol.
mlir::FailureOr<std::string>
emitArtifact(mlir::func::FuncOp entry, const kernels::Target &target,
             const llvm::StringMap<std::string> &images, const Plan &plan);

} // namespace meshattn

#endif // MESHATTN_ARTIFACT_EMIT_H
