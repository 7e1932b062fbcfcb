#include "meshattn/Target/Passes.h"

#include "Target/Target.h"
#include "mlir/IR/OperationSupport.h"

using namespace mlir;

namespace meshattn::kernels {

#define GEN_PASS_DEF_TILELOWERPASS
#define GEN_PASS_DEF_TILESCHEDULEPASS
#include "meshattn/Target/Passes.h.inc"

namespace {

/// Runs `step` on each program, with its schedule.
template <template <typename> class Generated, auto step>
struct TargetPass : Generated<TargetPass<Generated, step>> {
  using Generated<TargetPass>::Generated;
  /// For exactly the features that `exact` has.
  explicit TargetPass(const Target &exact) : machine(exact) {
    this->target = exact.name().str();
    this->processor = exact.processor;
  }

  LogicalResult initialize(MLIRContext *context) override {
    loadKernelDialects(context);
    llvm::Expected<Target> named =
        machine ? *machine : Target::get(this->target, this->processor);
    if (!named)
      return emitError(UnknownLoc::get(context), toString(named.takeError()));
    machine = std::move(*named);
    return success();
  }

  void runOnOperation() override {
    auto visit = [&](tile::KernelOp program) {
      using enum Parameter::Kind;
      std::vector<Parameter> parameters;
      for (auto [name, type] :
           llvm::zip(program.getNames().getAsValueRange<StringAttr>(),
                     program.getRegion().getArgumentTypes()))
        parameters.push_back({name.str(), type.isInteger() ? Integer
                                          : type.isFloat() ? Real
                                                           : Output});
      std::optional kernel = ScheduledKernel::get(
          program.getSymName().str(), parameters, program.getWork(), *machine,
          tuningOf(program->getAttrOfType<DictionaryAttr>(kTuning)),
          [&] { return program.emitError(); });
      if (kernel && succeeded(step(program, *kernel, *machine)))
        return WalkResult::skip();
      this->signalPassFailure();
      return WalkResult::interrupt();
    };
    this->getOperation()->template walk<WalkOrder::PreOrder>(visit);
  }

  std::optional<Target> machine;
};

LogicalResult schedule(tile::KernelOp program, const ScheduledKernel &kernel,
                       const Target &) {
  return kernel.schedule->assignLayouts(program);
}

LogicalResult lower(tile::KernelOp program, const ScheduledKernel &kernel,
                    const Target &target) {
  // Launches are sized by the schedule alone, so the program must agree.
  OwningOpRef<tile::KernelOp> stated = program.clone();
  if (failed(kernel.schedule->assignLayouts(*stated)))
    return failure();
  if (!OperationEquivalence::isEquivalentTo(
          program, *stated, OperationEquivalence::IgnoreLocations))
    return program.emitOpError()
           << "does not have the layouts that " << target.name()
           << " states; run --tile-schedule for that target first";
  Emitter emit(program.getContext());
  emit.setInsertionPoint(program);
  Backend::of(target).buildEntry(
      cast<ModuleOp>(program->getParentOp()), kernel, target, emit,
      [&](Entry entry) {
        Arguments given = entry.arguments;
        auto lookUp = [&](StringRef name) {
          if (llvm::is_contained(llvm::map_range(kernel.parameters,
                                                 std::mem_fn(&Parameter::name)),
                                 name))
            return given[name];
          if (!std::exchange(emit.hasFailed, true))
            program.emitOpError("lacks the parameter '")
                << name << "', which its schedule reads";
          return emit.i64(1);
        };
        entry.arguments = {emit, lookUp};
        kernel.schedule->lower(program, entry);
      });
  program.erase();
  return failure(emit.hasFailed);
}

using SchedulePass = TargetPass<impl::TileSchedulePassBase, schedule>;
using LowerPass = TargetPass<impl::TileLowerPassBase, lower>;

} // namespace

void buildTileLowering(OpPassManager &passes, const Target &target) {
  passes.addPass(std::make_unique<SchedulePass>(target));
  passes.addPass(tile::createTileExpandMathPass());
  passes.addPass(std::make_unique<LowerPass>(target));
}

} // namespace meshattn::kernels
