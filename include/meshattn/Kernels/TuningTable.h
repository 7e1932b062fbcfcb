//===- TuningTable.h - Which tuning each launch gets ----------------------===//
//
// A table is a JSON file, which docs/tuning.md describes. It only picks among
// kernels that give the same results, and the pick ends up in a declaration, so
// the kernel cache need know nothing of it.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_KERNELS_TUNINGTABLE_H
#define MESHATTN_KERNELS_TUNINGTABLE_H

#include "meshattn/Kernels/Target.h"

namespace meshattn::kernels {

struct TuningTable {
  struct Entry {
    /// Whether it is for the plain kernel of this name, at some sizes.
    bool names(const Target &wanted, const std::string &name) const;

    Target::Kind target;
    /// A shell pattern.
    std::string kernel;
    /// The least and greatest value of some of the launch's integers.
    std::map<std::string, std::pair<int64_t, int64_t>> sizes;
    /// What differs from the default. With none, the plain kernel stays.
    std::optional<Tuning> tuning;
  };

  /// An empty path gives an empty table.
  static llvm::Expected<TuningTable> read(llvm::StringRef path);
  /// MESHATTN_TUNING, or else empty.
  static std::string pathFromEnvironment();

  /// Text that `read` takes.
  std::string toJson() const;

  /// For messages.
  std::string path;
  /// The first that applies wins.
  std::vector<Entry> entries;
};

} // namespace meshattn::kernels

#endif // MESHATTN_KERNELS_TUNINGTABLE_H
