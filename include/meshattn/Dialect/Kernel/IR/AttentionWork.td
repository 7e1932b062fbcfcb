//===- AttentionWork.td - What a target knows of an attention kernel ------===//

#ifndef MESHATTN_DIALECT_KERNEL_IR_ATTENTIONWORK_TD
#define MESHATTN_DIALECT_KERNEL_IR_ATTENTIONWORK_TD

defvar Traits = [
  // The program's form.
  "Decodes", "Differentiates", "Accumulates", "Finalizes", "Strided",
  "Deterministic",
  // The shape of what is visible.
  "Triangular", "Banded",
  // What its maps cost: a read for each pair, or many instructions.
  "MaskReads", "ScoreReads", "LongMask", "LongScore",
  // Which tags they read, beside a partial tile's positions and segments.
  "AlwaysTags", "RowIndices", "ColumnIndices"];

def Kernel_Trait : I32BitEnum<"Trait", "trait of an attention program",
    !foreach(i, !range(Traits), I32BitEnumCaseBit<Traits[i], i>)> {
  let cppNamespace = Kernel_Dialect.cppNamespace;
  let separator = " | ";
}

def Kernel_AttentionWorkAttr : AttrDef<Kernel_Dialect, "AttentionWork"> {
  let mnemonic = "attention";
  let summary = "The `work` of an attention program";
  let description = [{
    K and V are `stored` in `type` or as i8. A backward pass that `writes` dK and
    dV in a type does not add to them. Traits choose tile sizes and buffers, and
    never what is computed.
  }];
  let parameters = (ins "::mlir::Type":$type, "int64_t":$head_size,
                        "int64_t":$value_size, "::mlir::Type":$stored,
                        OptionalParameter<"::mlir::Type">:$writes,
                        DefaultValuedParameter<"Trait", "Trait()">:$traits);
  let assemblyFormat = "`<` struct(params) `>`";
}

#endif // MESHATTN_DIALECT_KERNEL_IR_ATTENTIONWORK_TD
