meshattn_tablegen(Passes.td
  Passes.h.inc -gen-pass-decls,-name=Target
  Passes.md -gen-pass-doc)
