//===- Handler.h - Runs a local step for XLA ------------------------------===//
//
// A call's operands are the rank and the artifact's arguments; its results are
// the artifact's and then the workspace. A call names its artifact, which would
// otherwise be repeated in XLA's program for every step of every layer.
//
// Loading code can wait for another GPU's collective, so it belongs in XLA's
// Initialize stage, which every local GPU leaves before any executes.
//
// A step never waits for another rank, so XLA may run any number at once, on
// any threads. Those that share a session take turns.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_XLA_HANDLER_H
#define MESHATTN_RUNTIME_XLA_HANDLER_H

#include "core/Artifact.h"
#include "xla/FfiApi.h"

#include <memory>

namespace meshattn::runtime {

void registerStep(const std::string &name,
                  const std::shared_ptr<const Artifact> &artifact);
void releaseStep(const std::string &name);

xla::Handler *xlaHandlerFor(MeshAttnDeviceKind device);

} // namespace meshattn::runtime

#endif // MESHATTN_RUNTIME_XLA_HANDLER_H
