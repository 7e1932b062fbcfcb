#include "emulator/Counts.h"

#include "comm/Launchers.h"
#include "emulator/Machine.h"

#include <nlohmann/json.hpp>

#include <fstream>
#include <iostream>

using namespace meshattn::emulator;

namespace {

uint64_t sumByPrefix(Tally Counts::*tally, const char *prefix) {
  Machine &machine = Machine::get();
  std::scoped_lock lock(machine.mutex);
  uint64_t sum = 0;
  for (const auto &[name, count] : machine.counts.*tally)
    if (name.starts_with(prefix ? prefix : ""))
      sum += count;
  return sum;
}

std::string formatReport() {
  Machine &machine = Machine::get();
  std::scoped_lock lock(machine.mutex);
  nlohmann::json report = {{"instructions", machine.counts.instructions},
                           {"launches", machine.counts.launches},
                           {"nccl", machine.counts.nccl},
                           {"groups", machine.counts.groups}};
  return report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace);
}

[[gnu::destructor]] void writeReport() {
  const char *path = std::getenv("MESHATTN_EMULATOR_REPORT");
  std::optional<meshattn::LaunchedProcess> launch =
      meshattn::LaunchedProcess::find();
  bool isFirst = !launch || launch->rank == 0;
  if (isFirst && path && *path &&
      !(std::ofstream(path) << formatReport() << '\n'
                            << std::flush))
    std::cerr << "error: cannot write the emulator's report to " << path
              << '\n';
}

} // namespace

uint64_t meshattnEmulatorInstructionCount(const char *prefix) {
  return sumByPrefix(&Counts::instructions, prefix);
}

uint64_t meshattnEmulatorLaunchCount(const char *prefix) {
  return sumByPrefix(&Counts::launches, prefix);
}

uint64_t meshattnEmulatorNcclCount(const char *prefix) {
  return sumByPrefix(&Counts::nccl, prefix);
}

uint64_t meshattnEmulatorGroupCount(const char *prefix) {
  return sumByPrefix(&Counts::groups, prefix);
}

const char *meshattnEmulatorReport() {
  thread_local std::string text;
  text = formatReport();
  return text.c_str();
}

void meshattnEmulatorResetCounts() {
  Machine &machine = Machine::get();
  std::scoped_lock lock(machine.mutex);
  machine.counts = {};
}
