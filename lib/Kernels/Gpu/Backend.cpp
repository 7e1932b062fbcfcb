#include "Kernels/Gpu/Backend.h"

#include "Kernels/Gpu/InlinePtx.h"
#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/GPUToNVVM/GPUToNVVMPass.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/LLVMCommon/MemRefBuilder.h"
#include "mlir/Conversion/LLVMCommon/TypeConverter.h"
#include "mlir/Conversion/MathToLLVM/MathToLLVM.h"
#include "mlir/Conversion/NVGPUToNVVM/NVGPUToNVVM.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVM.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/NVGPU/IR/NVGPUDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Dialect/Vector/Transforms/LoweringPatterns.h"
#include "mlir/IR/Iterators.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "mlir/Transforms/DialectConversion.h"
#include "llvm/IR/InlineAsm.h"
#include "llvm/IR/InstIterator.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/IR/OptBisect.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"

#include <mutex>
#include <numbers>

using namespace mlir;

namespace meshattn::kernels::gpu {
namespace {

constexpr llvm::StringLiteral kTriple = "nvptx64-nvidia-cuda";

struct Chip {
  llvm::StringLiteral name, features;
};
/// PTX 7.0 is the first version with sm_80, so every driver for it will do.
constexpr Chip kAmpere = {"sm_80", "+ptx70"};
constexpr Chip kHopper = {"sm_90a", "+ptx81"};

constexpr int64_t kTensorMapBytes = 128, kTensorMapAlignment = 64;

/// Generated code is already unrolled and in SSA form, and ptxas optimises it
/// again, so LLVM only has to tidy up.
constexpr llvm::StringLiteral kLlvmPasses =
    "function(early-cse,instcombine<no-verify-fixpoint>,simplifycfg)";

/// Returns the rows of a two-dimensional vector.
SmallVector<Value> rowsOf(OpBuilder &builder, Value matrix) {
  SmallVector<Value> rows;
  for (int64_t i = 0; i < cast<VectorType>(matrix.getType()).getDimSize(0); ++i)
    rows.push_back(
        builder.createOrFold<vector::ExtractOp>(matrix.getLoc(), matrix, i));
  return rows;
}

/// Upstream cannot lower a bf16 product, whose operands NVVM takes as i32.
void lowerProduct(RewriterBase &rewriter, nvgpu::MmaSyncOp op) {
  Location loc = op.getLoc();
  bool isBf16 = op.getMatrixA().getType().getElementType().isBF16();
  auto registersOf = [&](Value matrix) {
    SmallVector<Value> registers = rowsOf(rewriter, matrix);
    if (isBf16)
      for (Value &pair : registers)
        pair =
            LLVM::BitcastOp::create(rewriter, loc, rewriter.getI32Type(), pair);
    return registers;
  };
  SmallVector<Value> sums;
  for (int64_t i = 0; i < 4; ++i)
    sums.push_back(rewriter.createOrFold<vector::ExtractOp>(
        loc, op.getMatrixC(), ArrayRef<int64_t>{i / 2, i % 2}));
  NVVM::MMATypes type = isBf16 ? NVVM::MMATypes::bf16 : NVVM::MMATypes::f16;
  SmallVector<Value> left = registersOf(op.getMatrixA());
  SmallVector<Value> right = registersOf(op.getMatrixB());
  Value product = NVVM::MmaOp::create(
      rewriter, loc,
      LLVM::LLVMStructType::getLiteral(
          op.getContext(), SmallVector<Type>(4, rewriter.getF32Type())),
      left, right, sums, op.getMmaShapeAsArray(), std::nullopt, std::nullopt,
      std::array{type, type},
      std::array{NVVM::MMALayout::row, NVVM::MMALayout::col});
  for (int64_t i = 0; i < 4; ++i)
    sums[i] = LLVM::ExtractValueOp::create(rewriter, loc, product, i);
  rewriter.replaceOpWithNewOp<vector::FromElementsOp>(op, op.getType(), sums);
}

/// Makes what `asMemRef` stands for: a descriptor of which only the address is
/// ever read.
void lowerView(RewriterBase &rewriter, UnrealizedConversionCastOp op,
               const LLVMTypeConverter &converter) {
  auto descriptor = MemRefDescriptor::poison(
      rewriter, op.getLoc(), converter.convertType(op.getType(0)));
  descriptor.setAlignedPtr(rewriter, op.getLoc(), op.getOperand(0));
  op->setOperand(0, descriptor);
}

/// LLVM would select once for each term of a conjunction, though a GPU's
/// comparisons combine for free.
void lowerMasking(RewriterBase &rewriter, arith::SelectOp op) {
  if (!op.getType().isF32() ||
      !op.getCondition().getDefiningOp<arith::AndIOp>())
    return;
  rewriter.replaceOpWithNewOp<LLVM::InlineAsmOp>(
      op, op.getType(),
      ValueRange{op.getTrueValue(), op.getFalseValue(), op.getCondition()},
      "selp.f32 $0, $1, $2, $3;", "=f,f,f,b", /*has_side_effects=*/false,
      /*is_align_stack=*/false, LLVM::tailcallkind::TailCallKind::None,
      LLVM::AsmDialectAttr(), ArrayAttr());
}

/// Replaces the ops that upstream lowers badly, or through libdevice.
void lowerSpecialOps(Operation *root, const LLVMTypeConverter &converter) {
  IRRewriter rewriter(root->getContext());
  auto call = [&](StringRef name, Value operand) {
    return LLVM::CallIntrinsicOp::create(rewriter, operand.getLoc(),
                                         operand.getType(),
                                         rewriter.getStringAttr(name), operand)
        .getResult(0);
  };
  root->walk([&](Operation *op) {
    rewriter.setInsertionPoint(op);
    if (auto product = dyn_cast<nvgpu::MmaSyncOp>(op)) {
      lowerProduct(rewriter, product);
    } else if (auto view = dyn_cast<UnrealizedConversionCastOp>(op)) {
      lowerView(rewriter, view, converter);
    } else if (auto selection = dyn_cast<arith::SelectOp>(op)) {
      lowerMasking(rewriter, selection);
    } else if (isa<math::Exp2Op>(op)) {
      rewriter.replaceOp(
          op, call("llvm.nvvm.ex2.approx.ftz.f32", op->getOperand(0)));
    } else if (isa<math::LogOp>(op)) {
      Value log2 = call("llvm.nvvm.lg2.approx.f", op->getOperand(0));
      Value ln2 = arith::ConstantOp::create(
          rewriter, op->getLoc(),
          rewriter.getF32FloatAttr(std::numbers::ln2_v<float>));
      rewriter.replaceOpWithNewOp<arith::MulFOp>(op, log2, ln2);
    } else if (isa<vector::ExtractOp>(op)) {
      SmallVector<Value> folded;
      if (succeeded(rewriter.tryFold(op, folded)) && !folded.empty())
        rewriter.replaceOp(op, folded);
    }
  });
  // Two-dimensional vectors only ever carried fragments to and from products.
  root->walk<WalkOrder::PostOrder, ReverseIterator>([&](Operation *op) {
    if (op->getNumRegions() == 0 && isOpTriviallyDead(op))
      rewriter.eraseOp(op);
  });
}

LogicalResult convertToNvvm(mlir::gpu::GPUModuleOp module) {
  MLIRContext *context = module.getContext();
  LLVMTypeConverter converter(context);
  configureGpuToNVVMTypeConverter(converter);
  converter.addConversion([](nvgpu::DeviceAsyncTokenType type) {
    return IntegerType::get(type.getContext(), 32);
  });

  lowerSpecialOps(module, converter);

  RewritePatternSet patterns(context);
  // The lowest benefit lets LLVM's instructions win over calls to libdevice.
  populateGpuToNVVMConversionPatterns(converter, patterns, /*benefit=*/0);
  populateNVGPUToNVVMConversionPatterns(converter, patterns);
  populateSCFToControlFlowConversionPatterns(patterns);
  arith::populateArithToLLVMConversionPatterns(converter, patterns);
  cf::populateControlFlowToLLVMConversionPatterns(converter, patterns);
  populateMathToLLVMConversionPatterns(converter, patterns);
  populateVectorToLLVMConversionPatterns(converter, patterns);
  vector::populateVectorBroadcastLoweringPatterns(patterns);
  ub::populateUBToLLVMConversionPatterns(converter, patterns);

  LLVMConversionTarget target(*context);
  target.addLegalDialect<NVVM::NVVMDialect>();
  target.addLegalOp<mlir::gpu::GPUModuleOp>();
  if (failed(applyFullConversion(module, target, std::move(patterns))))
    return failure();

  SmallVector<UnrealizedConversionCastOp> casts;
  module.walk([&](UnrealizedConversionCastOp op) { casts.push_back(op); });
  reconcileUnrealizedCasts(casts);
  return success();
}

/// Passes tensor maps by value, which a `gpu.func` cannot say, and returns the
/// chip that the entry point is for.
Chip passTensorMaps(mlir::gpu::GPUModuleOp module) {
  Builder builder(module.getContext());
  Chip chip = kAmpere;
  for (auto function : module.getOps<LLVM::LLVMFuncOp>()) {
    for (auto [index, type] : llvm::enumerate(function.getArgumentTypes())) {
      if (type != builder.getType<LLVM::LLVMPointerType>())
        continue;
      function.setArgAttr(index, LLVM::LLVMDialect::getByValAttrName(),
                          TypeAttr::get(LLVM::LLVMArrayType::get(
                              builder.getI8Type(), kTensorMapBytes)));
      function.setArgAttr(index, LLVM::LLVMDialect::getAlignAttrName(),
                          builder.getI64IntegerAttr(kTensorMapAlignment));
      function.setArgAttr(index, NVVM::NVVMDialect::getGridConstantAttrName(),
                          builder.getUnitAttr());
      chip = kHopper;
    }
  }
  return chip;
}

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

std::unique_ptr<llvm::TargetMachine> createMachine(Chip chip) {
  static std::once_flag once;
  std::call_once(once, [] {
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
  });
  llvm::Triple triple(kTriple);
  std::string error;
  const llvm::Target *target =
      llvm::TargetRegistry::lookupTarget(triple, error);
  return std::unique_ptr<llvm::TargetMachine>(target->createTargetMachine(
      triple, chip.name, chip.features, llvm::TargetOptions(), std::nullopt));
}

void optimize(llvm::Module &module, llvm::TargetMachine &machine) {
  llvm::LoopAnalysisManager loops;
  llvm::FunctionAnalysisManager functions;
  llvm::CGSCCAnalysisManager calls;
  llvm::ModuleAnalysisManager modules;
  llvm::PassBuilder builder(&machine);
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(calls);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, calls, modules);
  llvm::ModulePassManager passes;
  llvm::cantFail(builder.parsePassPipeline(passes, kLlvmPasses));
  passes.run(module, modules);
}

} // namespace

OwningOpRef<ModuleOp>
buildKernel(MLIRContext *context, const Kernel &kernel, Resources resources,
            function_ref<void(Emitter &, const Entry &)> body) {
  Emitter emit(context);
  OwningOpRef<ModuleOp> code = ModuleOp::create(emit.getLoc());
  (*code)->setAttr(mlir::gpu::GPUDialect::getContainerModuleAttrName(),
                   emit.getUnitAttr());
  emit.setInsertionPointToStart(code->getBody());
  emit.setInsertionPointToStart(
      mlir::gpu::GPUModuleOp::create(emit, kernel.name()).getBody());

  std::vector<Parameter> parameters = kernel.parameters();
  bool takesMaps = parameters.back().kind == Parameter::Kind::TensorMap;

  // An external array of no size is how PTX names dynamic shared memory.
  LLVM::GlobalOp scratch;
  if (resources.scratchBytes)
    scratch = LLVM::GlobalOp::create(
        emit, LLVM::LLVMArrayType::get(emit.getI8Type(), 0),
        /*isConstant=*/false, LLVM::Linkage::External, "scratch", Attribute(),
        /*alignment=*/takesMaps ? 1024 : 128, kSharedSpace);

  SmallVector<Type> types;
  for (const Parameter &parameter : parameters) {
    if (parameter.kind == Parameter::Kind::Integer)
      types.push_back(emit.getI64Type());
    else if (parameter.kind == Parameter::Kind::Real)
      types.push_back(emit.getF64Type());
    else if (parameter.kind == Parameter::Kind::TensorMap)
      types.push_back(LLVM::LLVMPointerType::get(context));
    else
      types.push_back(LLVM::LLVMPointerType::get(context, kGlobalSpace));
  }
  auto function = mlir::gpu::GPUFuncOp::create(emit, kernel.name(),
                                               emit.getFunctionType(types, {}));
  function->setAttr(mlir::gpu::GPUDialect::getKernelFuncAttrName(),
                    emit.getUnitAttr());
  function.setKnownBlockSize(
      ArrayRef<int32_t>{static_cast<int32_t>(resources.threads), 1, 1});
  emit.setInsertionPointToStart(&function.getBody().front());

  Entry entry;
  for (auto [parameter, value] : zip(parameters, function.getArguments()))
    entry.arguments.add(parameter.name, emit.wrap(value));
  auto x = mlir::gpu::Dimension::x;
  Type i32 = emit.getI32Type();
  entry.block = emit.make<mlir::gpu::BlockIdOp>(x).to(i32);
  entry.blocks = emit.make<mlir::gpu::GridDimOp>(x).to(i32);
  entry.thread = emit.make<mlir::gpu::ThreadIdOp>(x).to(i32);
  if (scratch)
    entry.scratch = {emit.wrap(LLVM::AddressOfOp::create(emit, scratch)),
                     emit.getI8Type()};
  body(emit, entry);
  mlir::gpu::ReturnOp::create(emit);
  return code;
}

void allowAllRegisters(Emitter &emit) {
  emit.getBlock()
      ->getParent()
      ->getParentOfType<mlir::gpu::GPUFuncOp>()
      ->setAttr(NVVM::NVVMDialect::getMinctasmAttrName(),
                emit.getI32IntegerAttr(1));
}

void keepLastLoopRolled(Emitter &emit) {
  MLIRContext *context = emit.getContext();
  auto unroll = LLVM::LoopUnrollAttr::get(
      context, /*disable=*/emit.getBoolAttr(true), {}, {}, {}, {}, {}, {});
  std::prev(emit.getInsertionPoint())
      ->setAttr("loop_annotation", LLVM::LoopAnnotationAttr::get(
                                       context, {}, {}, {}, unroll, {}, {}, {},
                                       {}, {}, {}, {}, {}, {}, {}, {}));
}

Value asMemRef(Pointer pointer) {
  Emitter &emit = pointer.address.emitter();
  unsigned space =
      cast<LLVM::LLVMPointerType>(pointer.address.type()).getAddressSpace();
  auto type = MemRefType::get({ShapedType::kDynamic}, pointer.element,
                              AffineMap(), emit.getI64IntegerAttr(space));
  return UnrealizedConversionCastOp::create(emit, type, pointer.address.value())
      .getResult(0);
}

void barrier(Emitter &emit) { mlir::gpu::BarrierOp::create(emit); }

// LLVM has only atom, which also returns the old value.
void reduceInto(Pointer target, Expr value) {
  Emitter &emit = value.emitter();
  if (value.lanes() == 1)
    inlinePtx(emit, "red.global.add.f32 [$0], $1;", {},
              {target.address, value});
  else
    inlinePtx(emit, "red.global.add.v2.f32 [$0], {$1, $2};", {},
              {target.address, value.lane(0), value.lane(1)});
}

FailureOr<std::string> compileImage(ModuleOp code) {
  auto modules = code.getOps<mlir::gpu::GPUModuleOp>();
  if (!llvm::hasSingleElement(modules))
    return code.emitError("a GPU kernel must be exactly one gpu.module");
  mlir::gpu::GPUModuleOp module = *modules.begin();
  if (failed(verify(code)) || failed(convertToNvvm(module)))
    return failure();
  Chip chip = passTensorMaps(module);

  StrengthReductionGate gate;
  llvm::LLVMContext llvmContext;
  llvmContext.setOptPassGate(gate);
  std::unique_ptr<llvm::Module> llvmModule =
      translateModuleToLLVMIR(module, llvmContext, module.getName());
  if (!llvmModule)
    return failure();
  std::unique_ptr<llvm::TargetMachine> machine = createMachine(chip);
  llvmModule->setTargetTriple(machine->getTargetTriple());
  llvmModule->setDataLayout(machine->createDataLayout());
  markConvergent(*llvmModule);
  optimize(*llvmModule, *machine);
  gate.inspect(*llvmModule);

  SmallString<0> text;
  llvm::raw_svector_ostream stream(text);
  llvm::legacy::PassManager passes;
  if (machine->addPassesToEmitFile(passes, stream, nullptr,
                                   llvm::CodeGenFileType::AssemblyFile))
    return code.emitError("LLVM cannot emit PTX");
  passes.run(*llvmModule);
  return std::string(text);
}

} // namespace meshattn::kernels::gpu
