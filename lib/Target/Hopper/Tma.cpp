#include "Target/Hopper/Tma.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace meshattn::kernels::gpu::hopper {

TensorMap mapRows(IntegerLookup integer, StringRef buffer, StringRef strides,
                  StringRef tokens, StringRef heads, Type element, int64_t rows,
                  int64_t width) {
  auto stride = [&](StringRef dimension) {
    return integer((strides + "_" + dimension + "_stride").str());
  };
  return {buffer.str(),
          element,
          {{width, 1, panelWidth(element)},
           {integer(tokens), stride("token"), rows},
           {integer(heads), stride("head"), 1},
           {integer("batch"), stride("batch"), 1}},
          kLineBytes};
}

static void copyPanels(const SharedTile &tile, Origin origin,
                       function_ref<void(Value panel, ValueRange at)> copy) {
  Emitter &emit = origin.token.emitter();
  int64_t width = panelWidth(tile.element);
  for (int64_t first = 0; first < tile.width; first += width)
    copy((tile.start + first / width * tile.lineStride).address,
         unwrap({origin.column + emit.i32(first), origin.token, origin.head,
                 origin.batch}));
}

/// Before PTX 8.6, a load's target is an address in the cluster. One in the
/// block is that already, but an addrspacecast would go by way of a generic
/// one.
static Value inCluster(Emitter &emit, Value shared) {
  auto type = emit.getType<LLVM::LLVMPointerType>(
      static_cast<unsigned>(NVVM::NVVMMemorySpace::SharedCluster));
  return LLVM::IntToPtrOp::create(
      emit, type,
      LLVM::PtrToIntOp::create(emit, emit.getI64Type(), shared).getRes());
}

void Tma::prefetch() const {
  Emitter &emit = address.emitter();
  // Given a generic address, LLVM finds the parameter and prefetches both.
  emit.when(electLane(emit), [&] {
    NVVM::PrefetchOp::create(emit, NVVM::PrefetchCacheLevelAttr(),
                             NVVM::CacheEvictionPriorityAttr(), address,
                             /*predicate=*/Value(), /*tensormap=*/true,
                             /*uniform=*/false, /*in_param_space=*/true);
  });
}

void Tma::load(const SharedTile &tile, Origin origin, Mbarrier barrier,
               int64_t blocks, Expr rank) const {
  Emitter &emit = address.emitter();
  SharedTile share = tile;
  Value everyBlock;
  if (blocks > 1) {
    int64_t rows = tile.rows / blocks;
    share = tile.slice(tile::Side::Rows, rank * rows, rows);
    origin.token = origin.token + rank * rows;
    everyBlock = emit.constant(emit.getI16Type(), (1 << blocks) - 1);
  }
  emit.when(electLane(emit), [&] {
    NVVM::MBarrierExpectTxOp::create(
        emit, barrier.word.address,
        emit.i32(tile.rows * SharedTile::pitchOf(tile.element, tile.width)));
    copyPanels(share, origin, [&](Value panel, ValueRange coordinates) {
      NVVM::CpAsyncBulkTensorGlobalToSharedClusterOp::create(
          emit, inCluster(emit, panel), address, coordinates,
          barrier.word.address, /*im2colOffsets=*/ValueRange(), everyBlock,
          /*l2CacheHint=*/Value(), NVVM::TMALoadMode::TILE, /*isCTAOnly=*/false,
          NVVM::CTAGroupKindAttr(), /*predicate=*/Value());
    });
  });
}

void Tma::store(const SharedTile &tile, Origin origin, bool adds) const {
  Emitter &emit = address.emitter();
  emit.when(electLane(emit), [&] {
    copyPanels(tile, origin, [&](Value panel, ValueRange coordinates) {
      if (adds)
        NVVM::CpAsyncBulkTensorReduceOp::create(
            emit, address, panel, NVVM::TMAReduxKind::ADD,
            NVVM::TMAStoreMode::TILE, coordinates, /*l2CacheHint=*/Value());
      else
        NVVM::CpAsyncBulkTensorSharedCTAToGlobalOp::create(
            emit, address, panel, coordinates, /*l2CacheHint=*/Value(),
            NVVM::TMAStoreMode::TILE, /*predicate=*/Value());
    });
    NVVM::CpAsyncBulkCommitGroupOp::create(emit);
  });
}

// Groups belong to threads, and the lanes that were not elected have none.
void awaitStores(Emitter &emit, int64_t younger) {
  NVVM::CpAsyncBulkWaitGroupOp::create(emit, younger,
                                       /*read=*/emit.getUnitAttr());
  syncWarp(emit);
}

void completeStores(Emitter &emit) {
  NVVM::CpAsyncBulkWaitGroupOp::create(emit, 0, /*read=*/UnitAttr());
}

} // namespace meshattn::kernels::gpu::hopper
