// The commands of docs/kernels.md print the IR that it quotes, in that order, but for the names of values.

// RUN: cd %S/../..
// RUN: sed -n '/^```sh/,/^```$/{/```/!p}' docs/kernels.md > %t.sh
// RUN: sed -n '/^```\(mlir\|ptx\)/,/^```$/{/```/!p}' docs/kernels.md \
// RUN:   | sed -e 's/\.\.\./{{.*}}/g' -e 's/%%[a-z_0-9]\+/%%{{[a-z_0-9]+}}/g' -e 's/^/QUOTED: /' > %t.quoted
// RUN: sh -e %t.sh | FileCheck %t.quoted --check-prefix=QUOTED
