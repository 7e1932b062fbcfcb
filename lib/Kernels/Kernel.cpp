#include "meshattn/Kernels/Kernel.h"

#include "Dialect/Tile/Builder/Tiles.h"
#include "meshattn/Dialect/Kernel/IR/Declaration.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/NVGPU/IR/NVGPUDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/UB/IR/UBOps.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Dialect/X86Vector/X86VectorDialect.h"
#include "mlir/IR/Dominance.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/GPU/GPUToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"

using namespace mlir;

namespace meshattn::kernels {
namespace {

template <typename... Dialects>
struct DialectList {
  static void insert(DialectRegistry &registry) {
    registry.insert<Dialects...>();
  }
  static void load(MLIRContext *context) {
    context->loadDialect<Dialects...>();
  }
};

using KernelDialects =
    DialectList<KernelDialect, arith::ArithDialect, cf::ControlFlowDialect,
                func::FuncDialect, mlir::gpu::GPUDialect, LLVM::LLVMDialect,
                math::MathDialect, nvgpu::NVGPUDialect, NVVM::NVVMDialect,
                scf::SCFDialect, tile::TileDialect, ub::UBDialect,
                vector::VectorDialect, x86vector::X86VectorDialect>;

} // namespace

std::vector<Parameter> signature(Names inputs, Names outputs, Names integers,
                                 Names moreIntegers) {
  using enum Parameter::Kind;
  std::vector<Parameter> all;
  auto add = [&](Parameter::Kind kind, Names names) {
    for (StringRef name : names)
      if (!name.empty())
        all.push_back({name.str(), kind});
  };
  add(Input, inputs);
  add(Output, outputs);
  add(Integer, integers);
  add(Integer, moreIntegers);
  return all;
}

OwningOpRef<ModuleOp> Kernel::program(MLIRContext *context) const {
  Emitter emit(context);
  OwningOpRef<ModuleOp> code = ModuleOp::create(emit.getLoc());
  emit.setInsertionPointToStart(code->getBody());
  std::vector<Parameter> all = parameters();
  SmallVector<StringRef> names;
  SmallVector<Type> types;
  for (const Parameter &parameter : all) {
    names.push_back(parameter.name);
    types.push_back(parameter.type(tile::PointerType::get(context)));
  }
  auto op = tile::KernelOp::create(emit, name(), emit.getStrArrayAttr(names),
                                   work(context));
  buildRegion(emit, op.getRegion(), types, [&](const Exprs &given) {
    Arguments arguments;
    for (auto [name, value] : llvm::zip_equal(names, given))
      arguments.add(name, value);
    auto grid = tile::GridOp::create(emit, unwrap(extents(arguments)));
    return buildRegion(emit, grid.getRegion(), grid.getOperandTypes(),
                       [&](const Exprs &point) {
                         build(arguments, point);
                         return Exprs();
                       });
  });
  RewritePatternSet patterns(context);
  tile::MapOp::getCanonicalizationPatterns(patterns, context);
  // What is left unfolded is only longer.
  std::ignore = applyPatternsGreedily(op, std::move(patterns));
  IRRewriter rewriter(context);
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, op);
  return code;
}

Type Parameter::type(Type address) const {
  Builder types(address.getContext());
  if (kind == Kind::Integer)
    return types.getI64Type();
  return kind == Kind::Real ? types.getF64Type() : address;
}

void registerKernelDialects(DialectRegistry &registry) {
  KernelDialects::insert(registry);
  registerBuiltinDialectTranslation(registry);
  registerGPUDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
  registerNVVMDialectTranslation(registry);
}

void loadKernelDialects(MLIRContext *context) { KernelDialects::load(context); }

} // namespace meshattn::kernels
