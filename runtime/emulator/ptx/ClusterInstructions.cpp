// `mapa` and `barrier.cluster`.

#include "emulator/ptx/Decoder.h"

namespace meshattn::emulator {

static Action mapAddress(Decoder &d) {
  d.requireTarget(90);
  d.require("shared::cluster");
  Type type = d.type();
  return [result = d.target(0, type), address = d.source(1, type),
          rank = d.source(2, kB32)](Warp &warp, LaneMask lanes) {
    forEachLane(lanes, [&](unsigned lane) {
      warp.set(result, lane,
               warp.block->cluster.addressIn(warp.row(rank)[lane],
                                             warp.get(address, lane)));
    });
  };
}

Action meetCluster(Decoder &d) {
  d.requireTarget(90);
  d.accept("aligned");
  d.convergeWholeWarp();
  if (d.accept("arrive")) {
    d.accept("release");
    return [](Warp &warp, LaneMask) {
      if (warp.clusterArrivals++ != warp.clusterWaits)
        fail(CUDA_ERROR_LAUNCH_FAILED,
             "the warp arrives again at the cluster's barrier before it waits");
      warp.block->cluster.arrived.join(warp.clock);
      warp.tick();
      warp.block->cluster.releaseBarrier();
    };
  }
  d.require("wait");
  d.accept("acquire");
  return [](Warp &warp, LaneMask) {
    if (++warp.clusterWaits != warp.clusterArrivals)
      fail(CUDA_ERROR_LAUNCH_FAILED,
           "the warp waits at the cluster's barrier before it arrives");
    auto tryToEnd = [&warp] {
      const Cluster &cluster = warp.block->cluster;
      if (cluster.barrierPhase < warp.clusterWaits)
        return false;
      warp.clock.join(cluster.released);
      return true;
    };
    warp.sleep({tryToEnd, [] { return "the cluster's barrier"; }});
  };
}

void addClusterRules(Rules &rules) { rules.insert({"mapa", mapAddress}); }

} // namespace meshattn::emulator
