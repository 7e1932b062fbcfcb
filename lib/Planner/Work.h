//===- Work.h - Counting the pairs of tokens that a device scores ---------===//

#ifndef MESHATTN_LIB_PLANNER_WORK_H
#define MESHATTN_LIB_PLANNER_WORK_H

#include "meshattn/Dialect/Spmd/IR/Sharding.h"

namespace meshattn {

/// Query i can see the keys from `i + first` to `i + last`, and no others.
struct Reach {
  /// Beyond any difference of indices.
  static constexpr int64_t kFar = int64_t{1} << 32;

  /// The same relation, from a key's side.
  Reach transposed() const { return {-last, -first}; }

  int64_t first = -kFar;
  int64_t last = kFar;
};

/// Visible pairs of a row and a column, when the rows are dealt to devices and
/// each device has all the columns.
struct Work {
  /// `team` neighbouring devices pool their rows and count as one.
  static Work of(const spmd::Placement &rows, int64_t columns, Reach reach,
                 int64_t team = 1);

  double total = 0;
  double busiest = 0;
};

} // namespace meshattn

#endif // MESHATTN_LIB_PLANNER_WORK_H
