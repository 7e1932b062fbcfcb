#include "Target/Cpu/Cpu.h"

#include "Dialect/Tile/Transforms/Elementary.h"
#include "Target/Cpu/AttentionTask.h"
#include "Target/E4M3.h"
#include "meshattn/Target/Passes.h"
#include "mlir/Conversion/ArithToLLVM/ArithToLLVM.h"
#include "mlir/Conversion/ControlFlowToLLVM/ControlFlowToLLVM.h"
#include "mlir/Conversion/FuncToLLVM/ConvertFuncToLLVM.h"
#include "mlir/Conversion/LLVMCommon/ConversionTarget.h"
#include "mlir/Conversion/SCFToControlFlow/SCFToControlFlow.h"
#include "mlir/Conversion/UBToLLVM/UBToLLVM.h"
#include "mlir/Conversion/VectorToLLVM/ConvertVectorToLLVM.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Dialect/X86Vector/Transforms.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

#include <bit>

using namespace mlir;

namespace meshattn::kernels {
#define GEN_PASS_DEF_CPUCONVERTTOLLVMPASS
#define GEN_PASS_DEF_CPUEXPANDCONVERSIONSPASS
#include "meshattn/Target/Passes.h.inc"
} // namespace meshattn::kernels

namespace meshattn::kernels::cpu {
namespace {

/// The machine that `code` states, or null after a diagnostic.
LLVM::TargetAttr statedTarget(ModuleOp code) {
  auto target = code->getAttrOfType<LLVM::TargetAttr>(
      LLVM::LLVMDialect::getTargetAttrName());
  if (!target)
    emitError(code.getLoc()) << "a CPU kernel's module needs an 'llvm.target'";
  return target;
}

using namespace elementary;

constexpr int64_t kInfinityBits = 0x7f800000;
/// How much shorter an f16's mantissa is, and its bias less, as f32 bits.
constexpr int64_t kF16Shift = 13;
constexpr int64_t kF16Rebias = (kExponentBias - 15) << kMantissaBits;

Expr widenByBits(Expr value) {
  Emitter &emit = value.emitter();
  Expr bits = value.bitcast(emit.getI16Type()).zeroExtend(emit.getI32Type());
  if (value.elementType().isBF16())
    return floatOf(bits << 16);
  Expr size = bits & 0x7fff;
  Expr normal = select(size >= 0x7c00, (size << kF16Shift) | kInfinityBits,
                       (size << kF16Shift) + kF16Rebias);
  Expr subnormal = bitsOf(size.to(emit.getF32Type()) * 0x1p-24);
  return floatOf(select(size < 0x400, subnormal, normal) |
                 ((bits & 0x8000) << 16));
}

/// Rounds what is left once `by` bits are shifted out.
Expr toNearestEven(Expr bits, int64_t by) {
  return bits + ((1 << (by - 1)) - 1) + ((bits >> by) & 1);
}

/// It rounds to the nearest, and ties to even. All ones is a NaN in both types.
/// x86's own instruction for bf16 would take subnormal numbers as zero.
Expr narrowByBits(Expr value, Type element) {
  Expr bits = bitsOf(value), narrow;
  if (element.isBF16()) {
    narrow =
        select(value != value, bits | INT32_MAX, toNearestEven(bits, 16)) >> 16;
  } else {
    Expr size = bits & INT32_MAX;
    // The floats just above 1/2 are as far apart as the subnormal f16s.
    Expr subnormal = bitsOf(floatOf(size) + 0.5) - std::bit_cast<int32_t>(0.5F);
    Expr normal = toNearestEven(size - kF16Rebias, kF16Shift) >> kF16Shift;
    narrow = select(floatOf(size) < 0x1p-14, subnormal, min(normal, 0x7c00));
    narrow =
        select(size > kInfinityBits, 0x7fff, narrow) | ((bits >> 16) & 0x8000);
  }
  return narrow.to(value.emitter().getI16Type()).bitcast(element);
}

using Conversion = std::function<Expr(Expr)>;

/// Expands an `arith.extf` or `arith.truncf` between f32 and `narrow`.
template <typename Op>
struct ExpandConversion : OpRewritePattern<Op> {
  ExpandConversion(Type narrow, Conversion convert)
      : OpRewritePattern<Op>(narrow.getContext()), narrow(narrow),
        convert(std::move(convert)) {}

  LogicalResult matchAndRewrite(Op op,
                                PatternRewriter &rewriter) const override {
    Emitter emit(op.getContext());
    emit.setListener(rewriter.getListener());
    emit.setLoc(op.getLoc());
    emit.setInsertionPoint(op);
    Expr from = emit.wrap(op.getIn()), to = emit.wrap(op.getOut());
    if (auto vector = dyn_cast<ShapedType>(from.type());
        vector && (!isa<VectorType>(vector) || vector.getRank() != 1))
      return failure();
    Type source = from.elementType(), result = to.elementType();
    if ((source != narrow || !result.isF32()) &&
        (result != narrow || !source.isF32()))
      return failure();
    rewriter.replaceOp(op, convert(from).value());
    return success();
  }

  Type narrow;
  Conversion convert;
};

struct ExpandPass : impl::CpuExpandConversionsPassBase<ExpandPass> {
  void runOnOperation() override {
    LLVM::TargetAttr target = statedTarget(getOperation());
    if (!target)
      return signalPassFailure();
    RewritePatternSet patterns(&getContext());
    auto expand = [&](Type type, const Conversion &widen, auto narrow) {
      patterns.add<ExpandConversion<arith::ExtFOp>>(type, widen);
      patterns.add<ExpandConversion<arith::TruncFOp>>(
          type, [=](Expr value) { return narrow(value, type); });
    };
    Builder types(&getContext());
    expand(types.getBF16Type(), widenByBits, narrowByBits);
    LLVM::TargetFeaturesAttr features = target.getFeatures();
    bool hasF16 = features.contains("+f16c");
    if (!hasF16)
      expand(types.getF16Type(), widenByBits, narrowByBits);
    auto widenF16 = [=](Expr half) {
      return hasF16 ? half.to(half.emitter().getF32Type()) : widenByBits(half);
    };
    expand(
        types.getType<Float8E4M3FNType>(),
        [=](Expr value) { return widenE4M3(value, widenF16); }, narrowToE4M3);
    walkAndApplyPatterns(getOperation(), std::move(patterns));
  }
};

struct ConvertPass : impl::CpuConvertToLlvmPassBase<ConvertPass> {
  void runOnOperation() override {
    MLIRContext *context = &getContext();
    LLVMTypeConverter converter(context);
    RewritePatternSet patterns(context);
    addScalarIntrinsics(converter, patterns);
    populateVectorToLLVMConversionPatterns(converter, patterns);
    populateX86VectorLegalizeForLLVMExportPatterns(converter, patterns);
    populateFuncToLLVMConversionPatterns(converter, patterns);
    ub::populateUBToLLVMConversionPatterns(converter, patterns);
    arith::populateArithToLLVMConversionPatterns(converter, patterns);
    cf::populateControlFlowToLLVMConversionPatterns(converter, patterns);
    LLVMConversionTarget target(*context);
    target.addLegalOp<ModuleOp>();
    if (failed(
            applyFullConversion(getOperation(), target, std::move(patterns))))
      signalPassFailure();
  }
};

struct CpuBackend final : Backend {
  MaybeSchedule schedule(Attribute work, const Target &target) const override {
    if (auto grid = dyn_cast<GridAttr>(work))
      return scheduleGrid(grid, target);
    if (auto product = dyn_cast<MatmulWorkAttr>(work))
      return scheduleMatmul(product, target);
    if (!isa<AttentionWorkAttr>(work))
      return llvm::createStringError("no schedule is for its work");
    AttentionWork own(work);
    AttentionPlan plan(own, {target, own.type, own.stored});
    if (own.has(Trait::Decodes))
      return scheduleDecode({own, RegisterBlock(target)}, plan);
    if (!own.has(Trait::Differentiates))
      return scheduleForward(plan);
    if (own.writes)
      return llvm::createStringError("it has 'writes', which only a GPU takes");
    return scheduleBackward(plan);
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
    for (auto [index, parameter] : llvm::enumerate(kernel.parameters)) {
      Pointer all{given[0], parameter.type(address)};
      entry.arguments.add(parameter.name, all.load(index, 1, sizeof(int64_t)));
    }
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
    llvm::LLVMContext context;
    auto module = target ? translateModuleToLLVMIR(code, context) : nullptr;
    if (!module)
      return failure();
    llvm::Expected<std::string> image = buildSharedObject(*module, target);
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
