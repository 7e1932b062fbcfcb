#include "Target/Target.h"

#include "Target/Ampere/Ampere.h"
#include "Target/Cpu/Cpu.h"
#include "Target/Cpu/Vectors.h"
#include "Target/Hopper/Hopper.h"
#include "mlir/Conversion/ArithCommon/AttrToLLVMConverter.h"
#include "mlir/Conversion/LLVMCommon/VectorPattern.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/MC/MCSubtargetInfo.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/TargetParser/Host.h"

using namespace llvm;

namespace meshattn::kernels {

/// The extensions that the runtime knows how to check for, sorted.
static constexpr StringLiteral kX86Features[] = {
    "avx",     "avx2",     "avx512bf16", "avx512bw", "avx512dq",
    "avx512f", "avx512vl", "avx512vnni", "bmi",      "bmi2",
    "f16c",    "fma",      "sse4.2"};

static Expected<Target> getCpu(StringRef processor) {
  Triple triple(sys::getProcessTriple());
  const llvm::Target *backend = cpu::findCodeGenerator(triple);
  if (!backend)
    return createStringError("the cpu target needs an x86-64 or AArch64 host, "
                             "but this one is " +
                             triple.getArchName());
  if (processor == cpu::kEmulatedBf16 && triple.isX86())
    return Target{Target::Kind::Cpu, triple.str(), processor.str(), {}};
  auto describe = [&](StringRef name) {
    return std::unique_ptr<MCSubtargetInfo>(
        backend->createMCSubtargetInfo(triple, name, ""));
  };
  if (!processor.empty() && !describe("")->isCPUStringValid(processor))
    return createStringError("unknown processor '" + processor +
                             "'; 'llc -mcpu=help' lists those of " +
                             triple.getArchName());

  Target target;
  target.triple = triple.str();
  target.processor = processor.empty() ? sys::getHostCPUName() : processor;
  if (triple.isAArch64()) {
    target.features = {"neon"};
    return target;
  }
  // A virtual machine may hide what its processor's name promises.
  StringMap<bool> host = sys::getHostCPUFeatures();
  std::unique_ptr<MCSubtargetInfo> named = describe(target.processor);
  for (StringRef feature : kX86Features)
    if (processor.empty() ? host.lookup(feature)
                          : named->checkFeatures(("+" + feature).str()))
      target.features.push_back(feature.str());
  return target;
}

Expected<Target> Target::get(StringRef name, StringRef processor) {
  for (Kind kind : {Kind::Cpu, Kind::Sm80, Kind::Sm90}) {
    Target target{kind};
    if (target.name() != name)
      continue;
    if (!target.isGpu())
      return getCpu(processor);
    if (!processor.empty())
      return createStringError("processor '" + processor +
                               "' applies only to the cpu target, not to " +
                               name);
    return target;
  }
  return createStringError("unknown target '" + name +
                           "'; the targets are cpu, sm_80 and sm_90");
}

StringRef Target::name() const {
  switch (kind) {
  case Kind::Cpu:
    return "cpu";
  case Kind::Sm80:
    return "sm_80";
  case Kind::Sm90:
    return "sm_90";
  }
  llvm_unreachable("unknown target");
}

const Backend &Backend::of(const Target &target) {
  if (target.kind == Target::Kind::Sm90)
    return gpu::hopper::backend();
  return target.isGpu() ? gpu::ampere::backend() : cpu::backend();
}

template <typename From, typename To>
using ToIntrinsic =
    mlir::VectorConvertToLLVMPattern<From, To,
                                     mlir::arith::AttrConvertFastMathToLLVM>;

void addScalarIntrinsics(const mlir::LLVMTypeConverter &converter,
                         mlir::RewritePatternSet &patterns) {
  using namespace mlir;
  patterns.add<ToIntrinsic<math::FmaOp, LLVM::FMulAddOp>,
               ToIntrinsic<math::AbsFOp, LLVM::FAbsOp>,
               ToIntrinsic<math::SqrtOp, LLVM::SqrtOp>,
               ToIntrinsic<arith::MinNumFOp, LLVM::MinNumOp>,
               ToIntrinsic<arith::MaxNumFOp, LLVM::MaxNumOp>>(converter,
                                                              /*benefit=*/2);
}

} // namespace meshattn::kernels
