meshattn_tablegen(Passes.td
  Passes.h.inc -gen-pass-decls,-name=Autodiff
  Passes.md -gen-pass-doc)
