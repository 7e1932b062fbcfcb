meshattn_tablegen(Passes.td
  Passes.h.inc -gen-pass-decls,-name=Exec
  Passes.md -gen-pass-doc)
