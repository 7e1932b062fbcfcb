// From LLVM IR to a shared object for one processor, in process.

#include "Target/Cpu/Cpu.h"
#include "Target/Cpu/Vectors.h"
#include "lld/Common/Driver.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/IR/IRBuilder.h"
#include "llvm/IR/PatternMatch.h"
#include "llvm/MC/MCSubtargetInfo.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Object/ObjectFile.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileOutputBuffer.h"
#include "llvm/Support/SaveAndRestore.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/TargetParser/Host.h"
#include "llvm/Transforms/Utils/CodeExtractor.h"

#include <mutex>
#include <sys/mman.h>
#include <unistd.h>

LLD_HAS_DRIVER(elf)

using namespace llvm;

namespace meshattn::kernels::cpu {

/// Generated code is already blocked and vectorised, so LLVM only tidies up.
static constexpr StringLiteral kLlvmPasses =
    "function(early-cse,instcombine<no-verify-fixpoint>,simplifycfg,"
    "loop-mssa(loop-rotate,licm),early-cse,simplifycfg)";

/// Null if kernels cannot run there.
static const llvm::Target *findCodeGenerator(const Triple &triple) {
  if (triple.getArch() != Triple::x86_64)
    return nullptr;
  [[maybe_unused]] static const bool failed =
      InitializeNativeTarget() || InitializeNativeTargetAsmPrinter();
  std::string error;
  return TargetRegistry::lookupTarget(triple, error);
}

/// The extensions that the runtime knows how to check for, sorted.
static constexpr StringLiteral kX86Features[] = {
    "avx",     "avx2",     "avx512bf16", "avx512bw", "avx512dq",
    "avx512f", "avx512vl", "avx512vnni", "bmi",      "bmi2",
    "f16c",    "fma",      "sse4.2"};

Expected<Target> describe(StringRef processor) {
  Triple triple(sys::getProcessTriple());
  const llvm::Target *backend = findCodeGenerator(triple);
  if (!backend)
    return createStringError("the cpu target needs an x86-64 host, but this "
                             "one is " +
                             triple.getArchName() +
                             "; the targets sm_80 and sm_90 work here");
  Target target{Target::Kind::Cpu, triple.str(), processor.str(), {}};
  if (processor == kEmulatedBf16)
    return target;
  auto infoOf = [&](StringRef name) {
    return std::unique_ptr<MCSubtargetInfo>(
        backend->createMCSubtargetInfo(triple, name, ""));
  };
  if (!processor.empty() && !infoOf("")->isCPUStringValid(processor))
    return createStringError("unknown processor '" + processor +
                             "'; 'llc -mcpu=help' lists those of " +
                             triple.getArchName());

  if (processor.empty())
    target.processor = sys::getHostCPUName();
  // A virtual machine may hide what its processor's name promises.
  StringMap<bool> host = sys::getHostCPUFeatures();
  std::unique_ptr<MCSubtargetInfo> named = infoOf(target.processor);
  for (StringRef feature : kX86Features)
    if (processor.empty() ? host.lookup(feature)
                          : named->checkFeatures(("+" + feature).str()))
      target.features.push_back(feature.str());
  return target;
}

/// Whether LLVM makes this a scalar division or wide product for each lane.
static bool dividesByLanes(const Instruction &instruction) {
  if (!instruction.isIntDivRem() || !instruction.getType()->isVectorTy())
    return false;
  const Value *divisor = instruction.getOperand(1);
  return !isa<Constant>(divisor) ||
         (instruction.getType()->getScalarSizeInBits() == 64 &&
          !PatternMatch::match(divisor, PatternMatch::m_Power2()));
}

/// On x86 those all want the same two registers, and LLVM's scheduler takes
/// minutes over a block with thousands of them. So many of them become calls.
static void outlineDivisions(Module &module) {
  constexpr size_t kMostInlined = 16;
  SmallVector<Instruction *> divisions;
  for (Function &function : module)
    for (BasicBlock &block : function) {
      auto own = to_vector(
          make_pointer_range(make_filter_range(block, dividesByLanes)));
      if (own.size() > kMostInlined)
        divisions.append(own);
    }
  std::map<std::tuple<unsigned, Type *, Constant *>, Function *> routines;
  for (Instruction *division : divisions) {
    Type *type = division->getType();
    auto *constant = dyn_cast<Constant>(division->getOperand(1));
    Function *&routine = routines[{division->getOpcode(), type, constant}];
    if (!routine) {
      routine = Function::Create(
          FunctionType::get(type, {type, type}, /*isVarArg=*/false),
          Function::InternalLinkage, "divide", module);
      routine->setDoesNotAccessMemory();
      routine->setWillReturn();
      IRBuilder<> builder(BasicBlock::Create(module.getContext(), "", routine));
      builder.CreateRet(builder.CreateBinOp(
          cast<BinaryOperator>(division)->getOpcode(), routine->getArg(0),
          constant ? cast<Value>(constant) : routine->getArg(1)));
    }
    division->replaceAllUsesWith(IRBuilder<>(division).CreateCall(
        routine, {division->getOperand(0), division->getOperand(1)}));
    division->eraseFromParent();
  }
}

/// LLVM's scheduler and register allocator take quadratic time over a block as
/// long as a score function can make one, so such a block becomes calls.
static void outlineLongBlocks(Module &module) {
  constexpr size_t kLongestBlock = 8192, kPieceLength = 512;
  for (Function *function : to_vector(make_pointer_range(module))) {
    SmallVector<Instruction *> cuts, starts;
    for (BasicBlock &block : *function) {
      if (block.size() <= kLongestBlock)
        continue;
      size_t count = 0;
      for (Instruction &instruction : block) {
        if (isa<PHINode, AllocaInst>(instruction) ||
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
    for (Instruction *cut : reverse(cuts))
      cut->getParent()->splitBasicBlock(cut);
    CodeExtractorAnalysisCache analysis(*function);
    for (Instruction *start : starts)
      if (Function *piece =
              CodeExtractor(start->getParent()).extractCodeRegion(analysis))
        piece->addFnAttr(Attribute::NoInline);
  }
}

// LLD resets and reparses LLVM's command-line options, which belong to the
// program that we are part of. The build sends this library's calls for either
// here, and only LLD's are dropped: the wheel's commands are in it too.
static thread_local bool isLinking = false;

decltype(cl::ResetAllOptionOccurrences) realReset asm("__real_" RESET_OPTIONS);
decltype(realReset) resetOptions asm("__wrap_" RESET_OPTIONS);
decltype(cl::ParseCommandLineOptions) realParse asm("__real_" PARSE_OPTIONS);
decltype(realParse) parseOptions asm("__wrap_" PARSE_OPTIONS);

void resetOptions() {
  if (!isLinking)
    realReset();
}

bool parseOptions(int argc, const char *const *argv, StringRef overview,
                  raw_ostream *errors, vfs::FileSystem *files,
                  const char *variable, bool doubleDash) {
  return isLinking ||
         realParse(argc, argv, overview, errors, files, variable, doubleDash);
}

// LLD would map a file on disk for its output, and a full disk would then be a
// SIGBUS. So that call comes here too.
static thread_local std::string linked;

namespace {
class StringOutput : public FileOutputBuffer {
public:
  explicit StringOutput(size_t size) : FileOutputBuffer(""), bytes(size) {}
  uint8_t *getBufferStart() const override { return bytes.data(); }
  uint8_t *getBufferEnd() const override { return bytes.data() + bytes.size(); }
  size_t getBufferSize() const override { return bytes.size(); }
  Error commit() override {
    linked.assign(bytes.begin(), bytes.end());
    return Error::success();
  }

private:
  mutable std::vector<uint8_t> bytes;
};
} // namespace

decltype(FileOutputBuffer::create) createOutput asm("__wrap_" CREATE_OUTPUT);

Expected<std::unique_ptr<FileOutputBuffer>> createOutput(StringRef, size_t size,
                                                         unsigned) {
  return std::make_unique<StringOutput>(size);
}

/// LLVM calls its own runtime for what a processor lacks, which would only show
/// when the kernel is loaded.
static Error checkImports(StringRef bytes) {
  auto file = object::ObjectFile::createObjectFile({bytes, "kernel"});
  if (!file)
    return file.takeError();
  for (const object::SymbolRef &symbol : (*file)->symbols()) {
    StringRef name = cantFail(symbol.getName());
    if ((cantFail(symbol.getFlags()) & object::SymbolRef::SF_Undefined) &&
        !is_contained({"memcpy", "memset"}, name))
      return createStringError("it calls '" + name + "'");
  }
  return Error::success();
}

static Expected<std::string> linkSharedObject(StringRef object) {
  if (Error error = checkImports(object))
    return error;

  // The linker reads only files.
  int file = memfd_create("meshattn-object", MFD_CLOEXEC);
  scope_exit closeFile([&] { close(file); });
  if (file < 0 ||
      write(file, object.data(), object.size()) != std::ssize(object))
    return createStringError("it cannot be put in a memory file: " +
                             errnoAsErrorCode().message());
  std::string input = "/proc/self/fd/" + std::to_string(file);

  // The linker keeps its state in globals.
  static std::mutex mutex;
  static bool usable = true;
  std::scoped_lock lock(mutex);
  if (!usable)
    return createStringError("the linker crashed earlier in this process");
  std::string log;
  raw_string_ostream stream(log);
  SaveAndRestore linking(isLinking, true);
  lld::Result result =
      lld::lldMain({"ld.lld", "-shared", "--threads=1", "--strip-all",
                    input.c_str(), "-o", "/dev/null"},
                   stream, stream, {{lld::Gnu, &lld::elf::link}});
  usable = result.canRunAgain;
  if (result.retCode)
    return createStringError(StringRef(log).trim());
  return std::move(linked);
}

Expected<std::string> buildSharedObject(Module &module,
                                        mlir::LLVM::TargetAttr target) {
  outlineDivisions(module);
  // The processor's name only tunes the code: it would also bring instructions
  // that the runtime does not check for.
  Triple triple(target.getTriple().getValue());
  std::unique_ptr<TargetMachine> machine(
      findCodeGenerator(triple)->createTargetMachine(
          triple, "x86-64", target.getFeatures().getFeaturesString(), {},
          Reloc::PIC_));
  module.setTargetTriple(triple);
  module.setDataLayout(machine->createDataLayout());
  for (Function &function : module.getFunctionDefs()) {
    function.setDoesNotThrow();
    if (target.getChip() != kEmulatedBf16)
      function.addFnAttr("tune-cpu", target.getChip().getValue());
  }
  return linkSharedObject(emitMachineCode(module, *machine, kLlvmPasses,
                                          CodeGenFileType::ObjectFile,
                                          outlineLongBlocks));
}

} // namespace meshattn::kernels::cpu
