meshattn_tablegen(Passes.td
  Passes.h.inc -gen-pass-decls,-name=Tile
  Passes.md -gen-pass-doc)
