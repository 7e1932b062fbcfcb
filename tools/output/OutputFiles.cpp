#include "output/OutputFiles.h"

#include <cerrno>
#include <csignal>
#include <list>
#include <random>
#include <sys/stat.h>
#include <system_error>
#include <unistd.h>

namespace meshattn {
namespace fs = std::filesystem;

void checkErrno(bool succeeded) {
  if (!succeeded)
    throw std::runtime_error(std::generic_category().message(errno));
}

File openFile(const fs::path &path, const char *mode) {
  File file(std::fopen(path.c_str(), mode), std::fclose);
  checkErrno(file != nullptr);
  return file;
}

namespace {

/// A device or a pipe, which is written in place and never replaced.
bool isStream(const fs::path &path) {
  std::error_code ignored;
  return fs::is_other(path, ignored);
}

void write(File file, const FileContents &contents, bool durably = false) {
  checkErrno(std::fwrite(contents.header.data(), 1, contents.header.size(),
                         file.get()) == contents.header.size());
  for (std::span piece : contents.pieces)
    checkErrno(piece.empty() || std::fwrite(piece.data(), 1, piece.size(),
                                            file.get()) == piece.size());
  if (durably)
    checkErrno(std::fflush(file.get()) == 0 && fsync(fileno(file.get())) == 0);
  checkErrno(file.get_deleter()(file.release()) == 0);
}

/// A new file beside `target`, which is removed unless it replaces that.
class Draft {
public:
  explicit Draft(fs::path target)
      : target(std::move(target)),
        path(this->target.parent_path() /
             (".meshattn-" + std::to_string(std::random_device()()))),
        file(openFile(path, "wbx")) {}
  Draft(const Draft &) = delete;
  ~Draft() { unlink(path.c_str()); }

  void fill(const FileContents &contents) {
    struct stat old{};
    bool replaces = stat(target.c_str(), &old) == 0;
    if (replaces)
      fchmod(fileno(file.get()), old.st_mode & ACCESSPERMS);
    write(std::move(file), contents, /*durably=*/replaces);
  }
  void commit() const {
    checkErrno(std::rename(path.c_str(), target.c_str()) == 0);
  }

  const fs::path target;

private:
  fs::path path;
  File file;
};

/// Puts off requests to end the process, so that none leaves a draft behind.
class DeferredSignals {
public:
  DeferredSignals() {
    for (int signal : {SIGINT, SIGTERM, SIGHUP})
      previous[signal] =
          std::signal(signal, [](int signal) { pending = signal; });
  }
  DeferredSignals(const DeferredSignals &) = delete;
  ~DeferredSignals() {
    for (auto [signal, handler] : previous)
      std::signal(signal, handler);
    if (pending)
      std::raise(pending);
  }

private:
  static inline volatile std::sig_atomic_t pending = 0;
  std::map<int, void (*)(int)> previous;
};

} // namespace

fs::path checkOutputPath(const std::string &path) {
  return withContext("cannot write " + path, [&]() -> fs::path {
    if (path.empty())
      throw std::runtime_error("the path is empty");
    checkErrno(access(path.c_str(), W_OK) == 0 || errno == ENOENT);
    if (isStream(path))
      return path;
    fs::path target = fs::weakly_canonical(fs::absolute(path));
    if (fs::is_directory(target) || !target.has_filename())
      throw std::runtime_error("it is a directory");
    Draft trial(target);
    return target;
  });
}

void writeFiles(const std::map<fs::path, FileContents> &files) {
  auto attempt = [](const fs::path &path, const auto &body) {
    withContext("cannot write " + path.string(), body);
  };
  // Streams go first: they may block, and cannot be taken back.
  for (const auto &file : files)
    if (isStream(file.first))
      attempt(file.first,
              [&] { write(openFile(file.first, "wb"), file.second); });

  DeferredSignals deferred;
  std::list<Draft> drafts;
  for (const auto &file : files)
    if (!isStream(file.first))
      attempt(file.first,
              [&] { drafts.emplace_back(file.first).fill(file.second); });
  for (const Draft &draft : drafts)
    attempt(draft.target, [&] { draft.commit(); });
}

void writeFile(const std::string &path, std::string_view bytes) {
  FileContents contents{
      .pieces = {
          {reinterpret_cast<const uint8_t *>(bytes.data()), bytes.size()}}};
  if (path != "-")
    return writeFiles({{checkOutputPath(path), contents}});
  withContext("cannot write the output",
              [&] { write(File(stdout, std::fflush), contents); });
}

} // namespace meshattn
