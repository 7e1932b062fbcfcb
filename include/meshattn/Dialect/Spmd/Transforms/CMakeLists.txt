meshattn_tablegen(Passes.td
  Passes.h.inc -gen-pass-decls,-name=Spmd
  Passes.md -gen-pass-doc)
