//===- LoopConfig.h - What specialises a map or a reduction ---------------===//
//
// docs/kernel-abi.md gives its entries and parameters.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_LIB_KERNELS_LOOPS_LOOPCONFIG_H
#define MESHATTN_LIB_KERNELS_LOOPS_LOOPCONFIG_H

#include "Kernels/UserFunction.h"
#include "meshattn/Dialect/Kernel/IR/Declaration.h"

namespace meshattn::kernels {

/// How many consecutive turns an item of a `wide` kernel has.
constexpr int64_t kWideTurns = 4;

/// Where an argument of the function comes from, as the vector loop turns. Each
/// is its letter in a declaration's `access`.
enum class Access : char {
  Contiguous = 'c',
  Broadcast = 'b',
  Strided = 's',
  /// The element that the result replaces.
  Target = 't',
  /// An index that counts the vector loop, and one that counts others.
  Counter = 'i',
  OuterCounter = 'o',
  Parameter = 'p',
};

struct LoopConfig {
  static LoopConfig of(Declaration op);

  enum class Shape : uint8_t { Map, Columns, Rows };

  /// An argument of the function, or the target.
  struct Stream {
    bool isBuffer() const {
      return access == Access::Contiguous || access == Access::Broadcast ||
             access == Access::Strided;
    }
    std::string offset() const { return name + "_offset"; }
    std::string stride(unsigned loop) const {
      return name + "_stride" + std::to_string(loop);
    }

    std::string name;
    /// An argument that is the target has its name and access.
    Access access = Access::Contiguous;
    mlir::Type element;
  };

  static std::string size(unsigned loop) {
    return "size" + std::to_string(loop);
  }
  unsigned vectorLoop() const {
    return (shape == Shape::Rows ? loops : kept) - 1;
  }
  int64_t width() const { return isWide ? kWideTurns : 1; }
  std::string name() const;
  std::vector<Parameter> parameters() const;

  Shape shape = Shape::Map;
  Reduction reduction = Reduction::Sum;
  UserFunction function;
  /// The function's arguments, and then the target.
  llvm::SmallVector<Stream> streams;
  /// The first `kept` loops are the target's, and the rest are reduced.
  unsigned loops = 0, kept = 0;
  bool isWide = false, isSplit = false;
};

} // namespace meshattn::kernels

#endif // MESHATTN_LIB_KERNELS_LOOPS_LOOPCONFIG_H
