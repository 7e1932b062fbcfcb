// RUN: sed s/STRATEGY/all_gather/ %s | meshattn-opt --meshattn-grad --meshattn-partition | meshattn-opt | FileCheck %s --check-prefix=GATHER
// RUN: sed s/STRATEGY/ring/ %s | meshattn-opt --meshattn-grad --meshattn-partition | meshattn-opt | FileCheck %s --check-prefix=RING
// RUN: sed s/STRATEGY/ring/ %s | meshattn-opt --meshattn-grad --meshattn-partition --meshattn-lower | FileCheck %s --check-prefix=OVERLAP --implicit-check-not=exec.copy
// RUN: sed s/STRATEGY/ulysses/ %s | meshattn-opt --meshattn-grad --meshattn-partition | meshattn-opt | FileCheck %s --check-prefix=EXCHANGE --implicit-check-not=spmd.all_
// RUN: sed s/STRATEGY/split_kv/ %s | meshattn-opt --meshattn-grad --meshattn-partition | meshattn-opt | FileCheck %s --check-prefix=KEEP

spmd.mesh @mesh = <["cp"=8]>
#tokens = #spmd.sharding<@mesh, [{}, {"cp"}, {}, {}]>
!t = tensor<1x64x8x32xf16>

// K and V are gathered anew, and their gradients are summed before they are rounded.
// GATHER:         attn.finalize
// GATHER-COUNT-2: spmd.all_gather {{.*}} {again}
// GATHER:         %[[D:.*]]:3 = attn.partial_grad
// GATHER:         %[[DK:.*]] = spmd.reduce_scatter <sum> %[[D]]#0 {{.*}} -> tensor<1x8x8x32xf32>
// GATHER:         arith.truncf %[[DK]]

// The keys go out for the rows' totals. The gradients follow them back in f32, and arrive
// under the device's own step.
// RING:      attn.row_totals
// RING:      spmd.permute {{.*}}shift 1
// RING:      attn.row_totals
// RING:      attn.partial_grad
// RING:      scf.for {{.*}} iter_args({{.*}}, {{.*}}, %[[DK:[^ ]*]] = {{.*}}, {{.*}}, %[[DQ:[^ ]*]] =
// RING:        %[[EARLIER:.*]] = spmd.permute %[[DK]] {{.*}} shift -1 {{.*}}: tensor<1x8x8x32xf32>
// RING:        %[[D:.*]]:3 = attn.partial_grad {{.*}} after(%[[DQ]] :
// RING:        arith.addf %[[D]]#0, %[[EARLIER]]
// RING:      scf.yield
// RING-COUNT-2: attn.partial_grad
// RING:      %[[LAST:.*]] = arith.addf
// RING:      %[[HOME:.*]] = spmd.permute %[[LAST]]
// RING:      %[[OWN:.*]]:3 = attn.partial_grad %arg0, %arg1, %arg2
// RING:      arith.addf %[[OWN]]#0, %[[HOME]]

// OVERLAP:         exec.launch "attn.partial_grad"
// OVERLAP:         scf.for
// OVERLAP-COUNT-4:   exec.collective permute {{.*}} {event =
// OVERLAP-NOT:       exec.wait
// OVERLAP:           exec.launch "attn.partial_grad"

// Backward reuses what forward exchanged, and adds only the four reverses.
// EXCHANGE-COUNT-3: spmd.all_to_all {{.*}} split 2 join 1
// EXCHANGE:         spmd.all_to_all {{.*}} split 1 join 2
// EXCHANGE:         spmd.all_to_all %arg3 {{.*}} split 2 join 1
// EXCHANGE:         attn.partial_grad
// EXCHANGE-COUNT-3: spmd.all_to_all {{.*}} split 1 join 2 : tensor<1x64x1x32xf16>

// Only delta travels in the output's place, and the keys' gradients never move.
// KEEP: %[[DELTA:.*]] = attn.delta
// KEEP: spmd.all_gather %[[DELTA]]
// KEEP: %[[D:.*]]:3 = attn.partial_grad
// KEEP: spmd.reduce_scatter <sum> %[[D]]#2
// KEEP: arith.truncf %[[D]]#0
func.func @main(%q: !t {spmd.sharding = #tokens}, %k: !t {spmd.sharding = #tokens},
                %v: !t {spmd.sharding = #tokens}) -> !t {
  %out, %lse = attn.attention %q, %k, %v {strategy = "STRATEGY"} : !t, !t, !t -> !t, tensor<1x8x64xf32>
  return %out : !t
}
