//===- Kind.h - All of a call's arguments but the values in its arrays ----===//
//
// Calls of one kind pass the same checks and run the same program, so a front
// end does that work once. In Python, just to spell out a kind takes longer
// than a small attention does.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_PYTHON_NATIVE_KIND_H
#define MESHATTN_PYTHON_NATIVE_KIND_H

#include <nanobind/nanobind.h>

namespace meshattn::python {

void bindKind(nanobind::module_ &module);

} // namespace meshattn::python

#endif // MESHATTN_PYTHON_NATIVE_KIND_H
