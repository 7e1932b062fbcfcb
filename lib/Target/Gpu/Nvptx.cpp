#include "Target/Gpu/Nvptx.h"

#include "Target/Gpu/Threads.h"
#include "meshattn/Target/Passes.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/Instructions.h"
#include "llvm/IR/OptBisect.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"

#include <mutex>

using namespace mlir;
using namespace mlir::gpu;

namespace meshattn::kernels::gpu {
namespace {

constexpr llvm::StringLiteral kTriple = "nvptx64-nvidia-cuda";

/// Generated code is already unrolled and in SSA form, and ptxas optimises it
/// again, so LLVM only has to tidy up.
constexpr llvm::StringLiteral kLlvmPasses =
    "function(early-cse,instcombine<no-verify-fixpoint>,simplifycfg)";

/// A statement may hold a barrier, which LLVM must not copy into both sides of
/// a branch. MLIR has no way to say so.
void markConvergent(llvm::Module &module) {
  for (llvm::Function &function : module)
    for (llvm::Instruction &instruction : llvm::instructions(function))
      if (auto *call = dyn_cast<llvm::CallInst>(&instruction))
        if (call->isInlineAsm() &&
            cast<llvm::InlineAsm>(call->getCalledOperand())->hasSideEffects())
          call->setConvergent();
}

/// LLVM's strength reduction compares integer additions with each other. Those
/// of dropout's hashes for a large tile would take it half a minute.
class StrengthReductionGate final : public llvm::OptPassGate {
public:
  void inspect(const llvm::Module &module) {
    for (const llvm::Function &function : module)
      for (const llvm::Instruction &instruction : llvm::instructions(function))
        additions += instruction.getOpcode() == llvm::Instruction::Add;
  }

  bool isEnabled() const override { return additions > kMaxAdditions; }
  bool shouldRunPass(StringRef name, StringRef) const override {
    return name != "slsr";
  }

private:
  static constexpr int64_t kMaxAdditions = 1000;

  int64_t additions = 0;
};

std::unique_ptr<llvm::TargetMachine>
createMachine(NVVM::NVVMTargetAttr stated) {
  static std::once_flag once;
  std::call_once(once, [] {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
  });
  llvm::Triple triple(stated.getTriple());
  std::string error;
  const llvm::Target *target =
      llvm::TargetRegistry::lookupTarget(triple, error);
  return std::unique_ptr<llvm::TargetMachine>(target->createTargetMachine(
      triple, stated.getChip(), stated.getFeatures(), llvm::TargetOptions(),
      std::nullopt));
}

void passTensorMapByValue(GPUFuncOp function, unsigned argument) {
  constexpr int64_t kBytes = 128, kAlignment = 64;
  Builder builder(function);
  function.setArgAttr(
      argument, LLVM::LLVMDialect::getByValAttrName(),
      TypeAttr::get(LLVM::LLVMArrayType::get(builder.getI8Type(), kBytes)));
  function.setArgAttr(argument, LLVM::LLVMDialect::getAlignAttrName(),
                      builder.getI64IntegerAttr(kAlignment));
}

} // namespace

void NvptxBackend::buildEntry(ModuleOp code, const ScheduledKernel &kernel,
                              const Target &target, Emitter &emit,
                              function_ref<void(const Entry &)> body) const {
  code->setAttr(GPUDialect::getContainerModuleAttrName(), emit.getUnitAttr());
  auto device = GPUModuleOp::create(emit, kernel.name);
  Chip chip = chipOf(kernel);
  device.setTargetsAttr(emit.getArrayAttr(emit.getAttr<NVVM::NVVMTargetAttr>(
      /*optLevel=*/2, kTriple, chip.name, chip.features)));
  emit.setInsertionPointToStart(device.getBody());

  auto isMap = [](const Parameter &parameter) {
    return parameter.kind == Parameter::Kind::TensorMap;
  };
  Resources resources = kernel.resources();
  // An external array of no size is how PTX names dynamic shared memory.
  LLVM::GlobalOp scratch;
  if (resources.scratchBytes)
    scratch = LLVM::GlobalOp::create(
        emit, LLVM::LLVMArrayType::get(emit.getI8Type(), 0),
        /*isConstant=*/false, LLVM::Linkage::External, "scratch", Attribute(),
        /*alignment=*/isMap(kernel.parameters.back()) ? 1024 : 128,
        kSharedSpace);

  auto types =
      llvm::map_to_vector(kernel.parameters, [&](const Parameter &one) {
        return one.type(
            emit.getType<LLVM::LLVMPointerType>(isMap(one) ? 0 : kGlobalSpace));
      });
  auto function =
      GPUFuncOp::create(emit, kernel.name, emit.getFunctionType(types, {}));
  function->setAttr(GPUDialect::getKernelFuncAttrName(), emit.getUnitAttr());
  function.setKnownBlockSize(
      ArrayRef<int32_t>{static_cast<int32_t>(resources.threads), 1, 1});
  emit.setInsertionPointToStart(&function.getBody().front());

  Type i32 = emit.getI32Type();
  Entry entry{emit,
              {},
              emit.make<BlockIdOp>(Dimension::x).to(i32),
              emit.make<GridDimOp>(Dimension::x).to(i32),
              emit.make<ThreadIdOp>(Dimension::x).to(i32)};
  for (auto [parameter, value] :
       zip(kernel.parameters, function.getArguments())) {
    entry.arguments.add(parameter.name, emit.wrap(value));
    if (isMap(parameter))
      passTensorMapByValue(function, value.getArgNumber());
  }
  if (scratch)
    entry.scratch = {emit.wrap(LLVM::AddressOfOp::create(emit, scratch)),
                     emit.getI8Type()};
  body(entry);
  mlir::gpu::ReturnOp::create(emit);
}

void NvptxBackend::buildLowering(OpPassManager &passes) const {
  OpPassManager &onDevice = passes.nest<GPUModuleOp>();
  onDevice.addPass(createNvptxSelectInstructionsPass());
  onDevice.addPass(createSCFToControlFlowPass());
  onDevice.addPass(createNvptxConvertToLlvmPass());
}

FailureOr<std::string> NvptxBackend::emitImage(ModuleOp code) const {
  // A kernel's module holds nothing else.
  auto device = cast<GPUModuleOp>(code.getBody()->front());
  StrengthReductionGate gate;
  llvm::LLVMContext context;
  context.setOptPassGate(gate);
  std::unique_ptr<llvm::Module> module =
      translateModuleToLLVMIR(device, context, device.getName());
  if (!module)
    return failure();
  std::unique_ptr<llvm::TargetMachine> machine =
      createMachine(cast<NVVM::NVVMTargetAttr>(device.getTargetsAttr()[0]));
  module->setTargetTriple(machine->getTargetTriple());
  module->setDataLayout(machine->createDataLayout());
  markConvergent(*module);
  return emitMachineCode(
      *module, *machine, kLlvmPasses, llvm::CodeGenFileType::AssemblyFile,
      [&](llvm::Module &optimized) { gate.inspect(optimized); });
}

} // namespace meshattn::kernels::gpu
