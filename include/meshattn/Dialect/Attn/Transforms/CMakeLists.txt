meshattn_tablegen(Passes.td
  Passes.h.inc -gen-pass-decls,-name=Attn
  Passes.md -gen-pass-doc)
