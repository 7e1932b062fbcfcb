meshattn_tablegen(Passes.td
  Passes.h.inc -gen-pass-decls,-name=Planner
  Passes.md -gen-pass-doc)
