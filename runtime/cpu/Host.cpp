#include "cpu/Host.h"

#include "core/Error.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <sched.h>
#include <sys/resource.h>
#include <thread>

namespace meshattn::runtime {
namespace {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

/// The number after `key` at the start of a line; with no key, the first.
std::optional<double> readNumber(const std::filesystem::path &path,
                                 std::string_view key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    uint64_t value = 0;
    if (line.starts_with(key) &&
        std::istringstream(line.substr(key.size())) >> value)
      return static_cast<double>(value);
  }
  return std::nullopt;
}

/// The least room in this process's cgroup and those above it. File pages count
/// as room, since the kernel drops them before it kills.
double roomInCgroups() {
  double room = kUnlimited;
  std::ifstream memberships("/proc/self/cgroup");
  for (std::string line; std::getline(memberships, line);) {
    bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos)
      continue;
    std::filesystem::path root =
        unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    std::filesystem::path group =
        line.substr(line.find(':', line.find(':') + 1) + 1);
    for (group = group.relative_path();; group = group.parent_path()) {
      auto read = [&](const char *file, std::string_view key = "") {
        return readNumber(root / group / file, key);
      };
      if (auto limit = read(unified ? "memory.max" : "memory.limit_in_bytes")) {
        double used = read(unified ? "memory.current" : "memory.usage_in_bytes")
                          .value_or(0);
        for (const char *key : {"active_file ", "inactive_file "})
          used -= read("memory.stat", concat(unified ? "" : "total_", key))
                      .value_or(0);
        room = std::min(room, *limit - used);
      }
      if (group.empty())
        break;
    }
  }
  return room;
}

double roomInAddressSpace() {
  rlimit limit{};
  if (getrlimit(RLIMIT_AS, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
    return kUnlimited;
  return static_cast<double>(limit.rlim_cur) -
         1024 * readNumber("/proc/self/status", "VmSize:").value_or(0);
}

} // namespace

void checkHostMemory(double bytes) {
  // Asking costs more than a small allocation does.
  if (bytes < 16 << 20)
    return;
  double free =
      1024 * readNumber("/proc/meminfo", "MemAvailable:").value_or(kUnlimited);
  checkFits(
      bytes,
      std::max(0.0, std::min({free, roomInCgroups(), roomInAddressSpace()})),
      "the host");
}

int allowedCores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0)
    return CPU_COUNT(&cores);
  return static_cast<int>(std::max(1U, std::thread::hardware_concurrency()));
}

#if defined(__x86_64__)

std::string_view hostArchitecture() { return "x86_64"; }

bool hostHasFeature(std::string_view feature) {
  // The builtin takes only literals.
#define HAS(name) (feature == (name) && __builtin_cpu_supports(name))
  return HAS("sse4.2") || HAS("avx") || HAS("avx2") || HAS("fma") ||
         HAS("f16c") || HAS("bmi") || HAS("bmi2") || HAS("avx512f") ||
         HAS("avx512vl") || HAS("avx512bw") || HAS("avx512dq") ||
         HAS("avx512bf16") || HAS("avx512vnni");
#undef HAS
}

#elif defined(__aarch64__)

std::string_view hostArchitecture() { return "aarch64"; }

bool hostHasFeature(std::string_view) { return false; }

#else
#error "meshattn runs on x86-64 and AArch64"
#endif

} // namespace meshattn::runtime
