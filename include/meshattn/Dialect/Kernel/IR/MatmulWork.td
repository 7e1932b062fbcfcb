//===- MatmulWork.td - The work of a matrix product -----------------------===//

#ifndef MESHATTN_DIALECT_KERNEL_IR_MATMULWORK_TD
#define MESHATTN_DIALECT_KERNEL_IR_MATMULWORK_TD

include "meshattn/Dialect/Kernel/IR/Declaration.td"

defvar MatmulOperand = AnyTypeOf<[F32, F16, BF16, I8]>;

def Grouping : EnumParameter<Kernel_Grouped> {
  let defaultValue = "Grouped::No";
}

def Kernel_MatmulWorkAttr : AttrDef<Kernel_Dialect, "MatmulWork"> {
  let mnemonic = "matmul";
  let summary = "The `work` of a matrix product's tile program";
  let description = "It says what `kernel.matmul` does.";
  defvar Flag = DefaultValuedParameter<"bool", "false">;
  let parameters = (ins
    MatmulOperand:$a, MatmulOperand:$b, AnyTypeOf<[F32, F16, BF16]>:$out,
    Flag:$a_transposed, Flag:$b_transposed, Flag:$few_rows,
    DefaultValuedParameter<"unsigned", "0">:$batch_dims,
    Grouping:$grouped);
  let assemblyFormat = "`<` struct(params) `>`";
}

#endif // MESHATTN_DIALECT_KERNEL_IR_MATMULWORK_TD
