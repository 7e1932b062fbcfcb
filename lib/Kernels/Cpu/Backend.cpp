#include "Kernels/Cpu/Backend.h"

#include "Kernels/Common/MachineCode.h"
#include "Kernels/Cpu/Link.h"
#include "Kernels/Cpu/Vectors.h"
#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/FuncToLLVM/ConvertFuncToLLVM.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVM.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "mlir/Transforms/DialectConversion.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/Module.h"
#include "llvm/IR/PatternMatch.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"
#include "llvm/Transforms/Utils/CodeExtractor.h"

#include <map>
#include <mutex>

using namespace mlir;

namespace meshattn::kernels::cpu {

/// Generated code is already blocked and vectorised, so LLVM only tidies up.
static constexpr llvm::StringLiteral kLlvmPasses =
    "function(early-cse,instcombine<no-verify-fixpoint>,simplifycfg,"
    "loop-mssa(loop-rotate,licm),early-cse,simplifycfg)";

const llvm::Target *findBackend(const llvm::Triple &triple) {
  if (triple.getArch() != llvm::Triple::x86_64 &&
      triple.getArch() != llvm::Triple::aarch64)
    return nullptr;
  static std::once_flag once;
  std::call_once(once, [] {
    llvm::InitializeNativeTarget();
    llvm::InitializeNativeTargetAsmPrinter();
  });
  std::string error;
  return llvm::TargetRegistry::lookupTarget(triple, error);
}

OwningOpRef<ModuleOp>
buildKernel(MLIRContext *context, const Kernel &kernel,
            function_ref<void(Emitter &, const Entry &)> body) {
  Emitter emit(context);
  OwningOpRef<ModuleOp> code = ModuleOp::create(emit.getLoc());
  emit.setInsertionPointToStart(code->getBody());
  Type address = LLVM::LLVMPointerType::get(context);
  Type i64 = emit.getI64Type();
  auto function = func::FuncOp::create(
      emit, kernel.name(), emit.getFunctionType({address, i64, address}, {}));
  emit.setInsertionPointToStart(function.addEntryBlock());

  Exprs given = emit.wrapAll(function.getArguments());
  Entry entry{{}, given[1], given[2]};
  for (auto [index, parameter] : llvm::enumerate(kernel.parameters())) {
    Type type = address;
    if (parameter.kind == Parameter::Kind::Integer)
      type = i64;
    else if (parameter.kind == Parameter::Kind::Real)
      type = emit.getF64Type();
    entry.arguments.add(parameter.name, Pointer{given[0], type}.load(
                                            index, 1, sizeof(int64_t)));
  }
  body(emit, entry);
  func::ReturnOp::create(emit);
  return code;
}

/// Replaces the conversions that LLVM would make a call for each lane.
static void expandConversions(ModuleOp code, const Target &target) {
  bool convertsF16 = hasFeature(target, "f16c") || hasFeature(target, "neon");
  auto needsExpansion = [&](Expr value) {
    return value.elementType().isBF16() ||
           (value.elementType().isF16() && !convertsF16);
  };
  Emitter emit(code.getContext());
  code.walk([&](Operation *op) {
    if (!isa<arith::ExtFOp, arith::TruncFOp>(op))
      return;
    emit.setInsertionPoint(op);
    Expr from = emit.wrap(op->getOperand(0));
    Expr to = emit.wrap(op->getResult(0));
    if (!needsExpansion(from) && !needsExpansion(to))
      return;
    to.value().replaceAllUsesWith(needsExpansion(from)
                                      ? widenByBits(from)
                                      : narrowByBits(from, to.elementType()));
    op->erase();
  });
}

static LogicalResult convertToLlvm(ModuleOp code) {
  MLIRContext *context = code.getContext();
  LLVMTypeConverter converter(context);
  RewritePatternSet patterns(context);
  populateVectorToLLVMConversionPatterns(converter, patterns);
  populateFuncToLLVMConversionPatterns(converter, patterns);
  ub::populateUBToLLVMConversionPatterns(converter, patterns);
  populateSCFToControlFlowConversionPatterns(patterns);
  arith::populateArithToLLVMConversionPatterns(converter, patterns);
  cf::populateControlFlowToLLVMConversionPatterns(converter, patterns);
  LLVMConversionTarget target(*context);
  target.addLegalOp<ModuleOp>();
  return applyFullConversion(code, target, std::move(patterns));
}

/// Whether LLVM makes this a scalar division or wide product for each lane.
static bool dividesByLanes(const llvm::Instruction &instruction) {
  if (!instruction.isIntDivRem() || !instruction.getType()->isVectorTy())
    return false;
  const llvm::Value *divisor = instruction.getOperand(1);
  return !isa<llvm::Constant>(divisor) ||
         (instruction.getType()->getScalarSizeInBits() == 64 &&
          !llvm::PatternMatch::match(divisor, llvm::PatternMatch::m_Power2()));
}

/// On x86 those all want the same two registers, and LLVM's scheduler takes
/// minutes over a block with thousands of them. So many of them become calls.
static void outlineDivisions(llvm::Module &module) {
  constexpr size_t kMostInlined = 16;
  SmallVector<llvm::Instruction *> divisions;
  for (llvm::Function &function : module)
    for (llvm::BasicBlock &block : function) {
      auto own = llvm::to_vector(llvm::make_pointer_range(
          llvm::make_filter_range(block, dividesByLanes)));
      if (own.size() > kMostInlined)
        divisions.append(own);
    }
  std::map<std::tuple<unsigned, llvm::Type *, llvm::Constant *>,
           llvm::Function *>
      routines;
  for (llvm::Instruction *division : divisions) {
    llvm::Type *type = division->getType();
    auto *constant = dyn_cast<llvm::Constant>(division->getOperand(1));
    llvm::Function *&routine =
        routines[{division->getOpcode(), type, constant}];
    if (!routine) {
      routine = llvm::Function::Create(
          llvm::FunctionType::get(type, {type, type}, /*isVarArg=*/false),
          llvm::Function::InternalLinkage, "divide", module);
      routine->setDoesNotAccessMemory();
      routine->setWillReturn();
      llvm::IRBuilder<> builder(
          llvm::BasicBlock::Create(module.getContext(), "", routine));
      builder.CreateRet(builder.CreateBinOp(
          cast<llvm::BinaryOperator>(division)->getOpcode(), routine->getArg(0),
          constant ? cast<llvm::Value>(constant) : routine->getArg(1)));
    }
    division->replaceAllUsesWith(llvm::IRBuilder<>(division).CreateCall(
        routine, {division->getOperand(0), division->getOperand(1)}));
    division->eraseFromParent();
  }
}

/// LLVM's scheduler and register allocator take quadratic time over a block as
/// long as a score function can make one, so such a block becomes calls.
static void outlineLongBlocks(llvm::Module &module) {
  constexpr size_t kLongestBlock = 8192, kPieceLength = 512;
  for (llvm::Function *function :
       llvm::to_vector(llvm::make_pointer_range(module))) {
    SmallVector<llvm::Instruction *> cuts;
    SmallVector<llvm::Instruction *> starts;
    for (llvm::BasicBlock &block : *function) {
      if (block.size() <= kLongestBlock)
        continue;
      size_t count = 0;
      for (llvm::Instruction &instruction : block) {
        if (isa<llvm::PHINode, llvm::AllocaInst>(instruction) ||
            count++ % kPieceLength != 0)
          continue;
        if (count > 1)
          starts.push_back(cuts.back());
        cuts.push_back(&instruction);
      }
    }
    if (cuts.empty())
      continue;
    // From the end, so that each instruction moves once.
    for (llvm::Instruction *cut : llvm::reverse(cuts))
      cut->getParent()->splitBasicBlock(cut);
    llvm::CodeExtractorAnalysisCache analysis(*function);
    for (llvm::Instruction *start : starts)
      if (llvm::Function *piece = llvm::CodeExtractor(start->getParent())
                                      .extractCodeRegion(analysis))
        piece->addFnAttr(llvm::Attribute::NoInline);
  }
}

/// The processor's name only tunes the code: it would also bring instructions
/// that the runtime does not check for.
static std::unique_ptr<llvm::TargetMachine> specialize(llvm::Module &module,
                                                       const Target &target) {
  llvm::Triple triple(target.triple);
  std::string features;
  for (const std::string &feature : target.features)
    features += (features.empty() ? "+" : ",+") + feature;
  std::unique_ptr<llvm::TargetMachine> machine(
      findBackend(triple)->createTargetMachine(
          triple, triple.isX86() ? "x86-64" : "generic", features,
          llvm::TargetOptions(), llvm::Reloc::PIC_));
  module.setTargetTriple(triple);
  module.setDataLayout(machine->createDataLayout());
  for (llvm::Function &function : module) {
    if (function.isDeclaration())
      continue;
    function.setDoesNotThrow();
    function.addFnAttr("tune-cpu", target.processor);
  }
  return machine;
}

FailureOr<std::string> compileImage(ModuleOp code, const Target &target) {
  expandConversions(code, target);
  if (failed(verify(code)) || failed(convertToLlvm(code)))
    return failure();
  llvm::LLVMContext context;
  std::unique_ptr<llvm::Module> module = translateModuleToLLVMIR(code, context);
  if (!module)
    return failure();
  outlineDivisions(*module);
  std::unique_ptr<llvm::TargetMachine> machine = specialize(*module, target);
  llvm::Expected<std::string> image = linkSharedObject(
      emitMachineCode(*module, *machine, kLlvmPasses,
                      llvm::CodeGenFileType::ObjectFile, outlineLongBlocks));
  if (!image)
    return code.emitError("cannot link a kernel: ")
           << llvm::toString(image.takeError());
  return *image;
}

} // namespace meshattn::kernels::cpu
