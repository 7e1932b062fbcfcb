meshattn_tablegen(Passes.td
  Passes.h.inc -gen-pass-decls,-name=Loops
  Passes.md -gen-pass-doc)
