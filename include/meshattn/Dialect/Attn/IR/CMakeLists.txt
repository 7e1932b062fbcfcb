meshattn_tablegen(AttnOps.td
  AttnDialect.h.inc -gen-dialect-decls,-dialect=attn
  AttnDialect.cpp.inc -gen-dialect-defs,-dialect=attn
  AttnTypes.h.inc -gen-typedef-decls,-typedefs-dialect=attn
  AttnTypes.cpp.inc -gen-typedef-defs,-typedefs-dialect=attn
  AttnOps.h.inc -gen-op-decls
  AttnOps.cpp.inc -gen-op-defs)
meshattn_tablegen(ExpertOps.td
  ExpertOps.h.inc -gen-op-decls
  ExpertOps.cpp.inc -gen-op-defs)
meshattn_tablegen(AttnDoc.td Attn.md -gen-dialect-doc,-dialect=attn)
meshattn_tablegen(AttnBase.td
  AttnInterfaces.h.inc -gen-op-interface-decls
  AttnInterfaces.cpp.inc -gen-op-interface-defs)
