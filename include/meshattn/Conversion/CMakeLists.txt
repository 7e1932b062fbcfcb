meshattn_tablegen(Passes.td
  Passes.h.inc -gen-pass-decls,-name=Conversion
  Passes.md -gen-pass-doc)
