//===- Launcher.h - Running as one of a launcher's processes --------------===//
//
// Each process has one rank. The first, the leader, alone prints and writes
// files.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_TOOLS_MESHATTN_RUN_LAUNCHER_H
#define MESHATTN_TOOLS_MESHATTN_RUN_LAUNCHER_H

#include "comm/Launchers.h"
#include "meshattn-c/Runtime.h"

#include <thread>

namespace meshattn::run {

/// Throws unless the launcher's processes can find each other.
void checkServesMpi(const Launcher &launcher);

/// When a process dies, mpirun sends the others SIGTERM. While this lives, that
/// cancels the session, whose error says where the rank was.
class CancelOnTermination {
public:
  explicit CancelOnTermination(MeshAttnSession *session);
  ~CancelOnTermination();

private:
  std::jthread watcher;
};

} // namespace meshattn::run

#endif // MESHATTN_TOOLS_MESHATTN_RUN_LAUNCHER_H
