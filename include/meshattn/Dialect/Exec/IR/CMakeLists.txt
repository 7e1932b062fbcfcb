meshattn_tablegen(ExecOps.td
  ExecDialect.h.inc -gen-dialect-decls,-dialect=exec
  ExecDialect.cpp.inc -gen-dialect-defs,-dialect=exec
  ExecOps.h.inc -gen-op-decls
  ExecOps.cpp.inc -gen-op-defs
  Exec.md -gen-dialect-doc,-dialect=exec)
meshattn_tablegen(ExecEnums.td
  ExecEnums.h.inc -gen-enum-decls
  ExecEnums.cpp.inc -gen-enum-defs)
