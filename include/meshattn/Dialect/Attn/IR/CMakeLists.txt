meshattn_tablegen(AttnOps.td
  AttnDialect.h.inc -gen-dialect-decls,-dialect=attn
  AttnDialect.cpp.inc -gen-dialect-defs,-dialect=attn
  AttnOps.h.inc -gen-op-decls
  AttnOps.cpp.inc -gen-op-defs
  Attn.md -gen-dialect-doc,-dialect=attn)
