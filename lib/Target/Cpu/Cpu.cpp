#include "Target/Cpu/Cpu.h"

#include "Target/Cpu/AttentionTask.h"
#include "meshattn/Target/Passes.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/ADT/TypeSwitch.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/PatternMatch.h"
#include "llvm/MC/MCSubtargetInfo.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/Transforms/Utils/CodeExtractor.h"

#include <map>
#include <mutex>

using namespace mlir;

namespace meshattn::kernels::cpu {

/// Generated code is already blocked and vectorised, so LLVM only tidies up.
static constexpr llvm::StringLiteral kLlvmPasses =
    "function(early-cse,instcombine<no-verify-fixpoint>,simplifycfg,"
    "loop-mssa(loop-rotate,licm),early-cse,simplifycfg)";

/// Null if kernels cannot run there.
static const llvm::Target *findCodeGenerator(const llvm::Triple &triple) {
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

/// The extensions that the runtime knows how to check for, sorted.
static constexpr StringLiteral kX86Features[] = {
    "avx",     "avx2",     "avx512bf16", "avx512bw", "avx512dq",
    "avx512f", "avx512vl", "avx512vnni", "bmi",      "bmi2",
    "f16c",    "fma",      "sse4.2"};

llvm::Expected<Target> describe(StringRef processor) {
  llvm::Triple triple(llvm::sys::getProcessTriple());
  const llvm::Target *backend = findCodeGenerator(triple);
  if (!backend)
    return llvm::createStringError(
        "the cpu target needs an x86-64 or AArch64 host, "
        "but this one is " +
        triple.getArchName());
  if (processor == kEmulatedBf16 && triple.isX86())
    return Target{Target::Kind::Cpu, triple.str(), processor.str(), {}};
  auto infoOf = [&](StringRef name) {
    return std::unique_ptr<llvm::MCSubtargetInfo>(
        backend->createMCSubtargetInfo(triple, name, ""));
  };
  if (!processor.empty() && !infoOf("")->isCPUStringValid(processor))
    return llvm::createStringError("unknown processor '" + processor +
                                   "'; 'llc -mcpu=help' lists those of " +
                                   triple.getArchName());

  Target target;
  target.triple = triple.str();
  target.processor =
      processor.empty() ? llvm::sys::getHostCPUName() : processor;
  if (triple.isAArch64()) {
    target.features = {"neon"};
    return target;
  }
  // A virtual machine may hide what its processor's name promises.
  llvm::StringMap<bool> host = llvm::sys::getHostCPUFeatures();
  std::unique_ptr<llvm::MCSubtargetInfo> named = infoOf(target.processor);
  for (StringRef feature : kX86Features)
    if (processor.empty() ? host.lookup(feature)
                          : named->checkFeatures(("+" + feature).str()))
      target.features.push_back(feature.str());
  return target;
}

LLVM::TargetAttr statedTarget(ModuleOp code) {
  auto target = code->getAttrOfType<LLVM::TargetAttr>(
      LLVM::LLVMDialect::getTargetAttrName());
  if (!target)
    emitError(code.getLoc()) << "a CPU kernel's module needs an 'llvm.target'";
  return target;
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
    SmallVector<llvm::Instruction *> cuts, starts;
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
static std::unique_ptr<llvm::TargetMachine>
specialize(llvm::Module &module, LLVM::TargetAttr target) {
  llvm::Triple triple(target.getTriple().getValue());
  std::unique_ptr<llvm::TargetMachine> machine(
      findCodeGenerator(triple)->createTargetMachine(
          triple, triple.isX86() ? "x86-64" : "generic",
          target.getFeatures().getFeaturesString(), llvm::TargetOptions(),
          llvm::Reloc::PIC_));
  module.setTargetTriple(triple);
  module.setDataLayout(machine->createDataLayout());
  for (llvm::Function &function : module) {
    if (function.isDeclaration())
      continue;
    function.setDoesNotThrow();
    if (target.getChip() != kEmulatedBf16)
      function.addFnAttr("tune-cpu", target.getChip().getValue());
  }
  return machine;
}

namespace {

MaybeSchedule scheduleAttention(const AttentionWork &work,
                                const Target &target) {
  if (work.has(Trait::Decodes))
    return scheduleDecode({work, RegisterBlock(target)});
  AttentionPlan plan(work, {target, work.type, work.type});
  if (!work.has(Trait::Differentiates))
    return scheduleForward(plan);
  if (work.writes)
    return llvm::createStringError("it has 'writes', which only a GPU takes");
  return scheduleBackward(plan);
}

struct CpuBackend final : Backend {
  MaybeSchedule schedule(Attribute work, const Target &target) const override {
    return llvm::TypeSwitch<Attribute, MaybeSchedule>(work)
        .Case([&](AttentionWorkAttr own) {
          return scheduleAttention(AttentionWork(own), target);
        })
        .Case([&](MatmulWorkAttr own) { return scheduleMatmul(own, target); })
        .Case(scheduleGrid)
        .Default([](Attribute) {
          return llvm::createStringError("no schedule is for its work");
        });
  }

  /// One function, called once for each task, with the parameters in an array.
  void buildEntry(ModuleOp code, const ScheduledKernel &kernel,
                  const Target &target, Emitter &emit,
                  function_ref<void(const Entry &)> body) const override {
    SmallVector<StringAttr> features;
    for (const std::string &feature : target.features)
      features.push_back(emit.getStringAttr("+" + feature));
    code->setAttr(LLVM::LLVMDialect::getTargetAttrName(),
                  emit.getAttr<LLVM::TargetAttr>(
                      emit.getStringAttr(target.triple),
                      emit.getStringAttr(target.processor),
                      emit.getAttr<LLVM::TargetFeaturesAttr>(features)));
    Type address = LLVM::LLVMPointerType::get(code.getContext());
    auto function = func::FuncOp::create(
        emit, kernel.name,
        emit.getFunctionType({address, emit.getI64Type(), address}, {}));
    emit.setInsertionPointToStart(function.addEntryBlock());
    Exprs given = emit.wrapAll(function.getArguments());
    Entry entry{emit, {}, given[1], {}, {}, {given[2], emit.getF32Type()}};
    for (auto [index, parameter] : llvm::enumerate(kernel.parameters))
      entry.arguments.add(parameter.name,
                          Pointer{given[0], parameter.type(address)}.load(
                              index, 1, sizeof(int64_t)));
    body(entry);
    func::ReturnOp::create(emit);
  }

  void buildLowering(OpPassManager &passes) const override {
    passes.addPass(createCpuExpandConversionsPass());
    passes.addPass(createSCFToControlFlowPass());
    passes.addPass(createCpuConvertToLlvmPass());
  }

  FailureOr<std::string> emitImage(ModuleOp code) const override {
    LLVM::TargetAttr target = statedTarget(code);
    if (!target)
      return failure();
    llvm::LLVMContext context;
    std::unique_ptr<llvm::Module> module =
        translateModuleToLLVMIR(code, context);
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
};

} // namespace

const Backend &backend() {
  static const CpuBackend instance;
  return instance;
}

} // namespace meshattn::kernels::cpu
