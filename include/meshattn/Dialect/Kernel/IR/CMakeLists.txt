meshattn_tablegen(Declaration.td
  KernelDialect.h.inc -gen-dialect-decls,-dialect=kernel
  KernelDialect.cpp.inc -gen-dialect-defs,-dialect=kernel
  KernelEnums.h.inc -gen-enum-decls
  KernelEnums.cpp.inc -gen-enum-defs
  KernelInterfaces.h.inc -gen-op-interface-decls
  KernelInterfaces.cpp.inc -gen-op-interface-defs)
meshattn_tablegen(KernelOps.td
  KernelAttrs.h.inc -gen-attrdef-decls
  KernelAttrs.cpp.inc -gen-attrdef-defs
  KernelOps.h.inc -gen-op-decls
  KernelOps.cpp.inc -gen-op-defs
  Kernel.md -gen-dialect-doc,-dialect=kernel)
