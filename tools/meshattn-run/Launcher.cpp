#include "Launcher.h"

#include <atomic>
#include <csignal>
#include <cstdlib>

namespace meshattn::run {
namespace {
std::atomic<bool> terminated = false;
} // namespace

std::optional<std::string_view> launchedRank() {
  // The second is also set by a scheduler that starts the processes itself.
  for (const char *name : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK"})
    if (const char *rank = std::getenv(name))
      return rank;
  return std::nullopt;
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
