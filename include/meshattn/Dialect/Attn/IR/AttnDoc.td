//===- AttnDoc.td - All of the dialect, for its reference page ------------===//

include "meshattn/Dialect/Attn/IR/AttnOps.td"
include "meshattn/Dialect/Attn/IR/ExpertOps.td"
