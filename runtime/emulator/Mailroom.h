// How NCCL's ranks reach one another from separate processes on one machine.
//
// They share a directory, named by the unique id, in which a message is a file
// that its reader removes. Each rank keeps a file of its own locked, so the
// others see when it has gone, however it went. The last to go removes it all.

#ifndef MESHATTN_RUNTIME_EMULATOR_MAILROOM_H
#define MESHATTN_RUNTIME_EMULATOR_MAILROOM_H

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace meshattn::emulator {

class Mailroom {
public:
  /// `token` is from the unique id.
  Mailroom(uint64_t token, int rank);
  Mailroom(const Mailroom &) = delete;
  ~Mailroom();

  void put(int to, const std::string &subject, std::string_view bytes) const;
  std::optional<std::string> take(int from, const std::string &subject) const;
  /// For a rank that is known to have come.
  bool hasGone(int other) const;

private:
  int rank;
  std::filesystem::path directory;
  int presence;
};

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_MAILROOM_H
