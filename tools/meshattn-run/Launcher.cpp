#include "Launcher.h"

#include <atomic>
#include <csignal>
#include <stdexcept>
#include <string>

namespace meshattn::run {
namespace {
std::atomic<bool> terminated = false;
} // namespace

void checkServesMpi(const Launcher &launcher) {
  if (launcher.mpi == Launcher::None)
    throw std::runtime_error(
        std::string(launcher.name) +
        " started several processes without MPI, so each would run all the "
        "ranks and write the same files; " +
        launcher.remedy +
        ", start only one, or pass --communicator in-process if each has a "
        "job of its own");
}

CancelOnTermination::CancelOnTermination(MeshAttnSession *session)
    : watcher([session](const std::stop_token &stop) {
        // A cancellation applies only to a call in progress, so it is repeated.
        while (!stop.stop_requested()) {
          if (terminated)
            meshattnSessionCancel(session);
          std::this_thread::sleep_for(std::chrono::milliseconds(20));
        }
      }) {
  std::signal(SIGTERM, [](int) { terminated = true; });
}

CancelOnTermination::~CancelOnTermination() { std::signal(SIGTERM, SIG_DFL); }

} // namespace meshattn::run
