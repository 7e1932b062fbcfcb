//===- GridWork.td - What a target knows of a grid of independent items ---===//

def Kernel_Item : Kernel_Enum<"Item", "length of an item's loops",
                              ["Single", "Short", "Long"]>;

def Kernel_GridAttr : AttrDef<Kernel_Dialect, "Grid"> {
  let mnemonic = "grid";
  let summary = "The `work` of a program whose items are small and independent";
  let description = [{
    An item takes about as long as moving `bytes`. Unless it is `single`, its own
    `tile.for` and `tile.visit` are worth sharing out. With `grain`, the kernel's
    parameter of that name gives the items of a CPU task, and with `blocks` that
    one gives the number of blocks.
  }];
  let parameters = (ins "int64_t":$bytes, EnumParameter<Kernel_Item>:$item,
                        DefaultValuedParameter<"bool", "false">:$grain,
                        DefaultValuedParameter<"bool", "false">:$blocks);
  let assemblyFormat = "`<` struct(params) `>`";
  let extraClassDeclaration = [{
    /// Enough work to hide the cost of starting a task.
    static constexpr int64_t kTaskBytes = 128 << 10;
  }];
}
