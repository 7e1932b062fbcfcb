meshattn_tablegen(Passes.td
  Passes.h.inc -gen-pass-decls,-name=Compiler
  Passes.md -gen-pass-doc)
