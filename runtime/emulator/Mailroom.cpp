#include "emulator/Mailroom.h"

#include "emulator/Failure.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

namespace meshattn::emulator {
namespace fs = std::filesystem;
namespace {

fs::path directoryOf(uint64_t token) {
  return fs::temp_directory_path() / concat("meshattn-nccl-", std::hex, token);
}

bool isLocked(const fs::path &path) {
  int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0)
    return false;
  bool locked = flock(file, LOCK_SH | LOCK_NB) != 0;
  close(file);
  return locked;
}

void check(bool succeeded, const fs::path &path) {
  if (!succeeded)
    fail(CUDA_ERROR_LAUNCH_FAILED, "the emulator's NCCL cannot use ",
         path.string(), ": ", std::generic_category().message(errno));
}

} // namespace

Mailroom::Mailroom(uint64_t token, int rank)
    : rank(rank), directory(directoryOf(token)) {
  check(mkdir(directory.c_str(), S_IRWXU) == 0 || errno == EEXIST, directory);
  fs::path path = directory / concat(rank, ".rank");
  presence = open(path.c_str(), O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC,
                  S_IRUSR | S_IWUSR);
  check(presence >= 0 && flock(presence, LOCK_EX) == 0, path);
}

Mailroom::~Mailroom() {
  close(presence);
  std::error_code error;
  for (fs::directory_iterator entry(directory, error), end; entry != end;
       entry.increment(error))
    if (entry->path().extension() == ".rank" && isLocked(entry->path()))
      return;
  fs::remove_all(directory, error);
}

void Mailroom::put(int to, const std::string &subject,
                   std::string_view bytes) const {
  fs::path draft = directory / concat(rank, ".draft"),
           path = directory / concat(rank, "-", to, "-", subject);
  check((std::ofstream(draft, std::ios::binary) << bytes << std::flush).good(),
        draft);
  check(std::rename(draft.c_str(), path.c_str()) == 0, path);
}

std::optional<std::string> Mailroom::take(int from,
                                          const std::string &subject) const {
  fs::path path = directory / concat(from, "-", rank, "-", subject);
  std::ifstream file(path, std::ios::binary);
  if (!file)
    return std::nullopt;
  std::string bytes(fs::file_size(path), '\0');
  check(file.read(bytes.data(), std::ssize(bytes)).good(), path);
  fs::remove(path);
  return bytes;
}

bool Mailroom::hasGone(int other) const {
  return !isLocked(directory / concat(other, ".rank"));
}

} // namespace meshattn::emulator
