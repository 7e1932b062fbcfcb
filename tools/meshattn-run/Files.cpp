#include "Files.h"

#include <cerrno>
#include <csignal>
#include <cstdio>
#include <fcntl.h>
#include <list>
#include <random>
#include <sys/mman.h>
#include <sys/stat.h>
#include <system_error>
#include <unistd.h>

namespace meshattn::run {
namespace fs = std::filesystem;
namespace {

using File = std::unique_ptr<FILE, int (*)(FILE *)>;

void checkErrno(bool succeeded) {
  if (!succeeded)
    throw std::runtime_error(std::generic_category().message(errno));
}

File open(const fs::path &path, const char *mode) {
  File file(std::fopen(path.c_str(), mode), std::fclose);
  checkErrno(file != nullptr);
  return file;
}

/// A device or a pipe, which is written in place and never replaced.
bool isStream(const fs::path &path) {
  std::error_code ignored;
  return fs::is_other(path, ignored);
}

void write(File file, const FileContents &contents) {
  checkErrno(std::fwrite(contents.header.data(), 1, contents.header.size(),
                         file.get()) == contents.header.size());
  for (Bytes piece : contents.pieces)
    checkErrno(piece.empty() || std::fwrite(piece.data(), 1, piece.size(),
                                            file.get()) == piece.size());
  checkErrno(std::fclose(file.release()) == 0);
}

/// A new file beside `target`, which is removed unless it replaces that.
class Draft {
public:
  explicit Draft(fs::path target)
      : target(std::move(target)),
        path(this->target.parent_path() /
             (".meshattn-" + std::to_string(std::random_device()()))),
        file(open(path, "wbx")) {}
  Draft(const Draft &) = delete;
  ~Draft() { unlink(path.c_str()); }

  void fill(const FileContents &contents) {
    if (struct stat old{}; stat(target.c_str(), &old) == 0)
      fchmod(fileno(file.get()), old.st_mode & ACCESSPERMS);
    write(std::move(file), contents);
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

TensorPath::TensorPath(const std::string &text) : file(text) {
  const std::string extension = ".safetensors";
  size_t start = text.find(extension + ":");
  if (start != std::string::npos) {
    file = text.substr(0, start + extension.size());
    name = text.substr(file.size() + 1);
  }
  if (file.ends_with(extension) && name.empty())
    throw std::runtime_error("name the tensor, as in " + file + ":NAME");
}

InputFile::InputFile(const std::string &path, uint64_t pipeLimit) {
  File file = open(path, "rb");
  struct stat status{};
  checkErrno(fstat(fileno(file.get()), &status) == 0);
  if (S_ISREG(status.st_mode) && status.st_size > 0) {
    size_t size = status.st_size;
    void *address =
        mmap(nullptr, size, PROT_READ, MAP_PRIVATE, fileno(file.get()), 0);
    checkErrno(address != MAP_FAILED);
    owner = std::shared_ptr<void>(
        address, [size](void *address) { munmap(address, size); });
    contents = {static_cast<const uint8_t *>(address), size};
    return;
  }
  constexpr size_t kChunk = 1 << 16;
  auto copy = std::make_shared<std::vector<uint8_t>>();
  while (!std::feof(file.get())) {
    size_t had = copy->size();
    if (had > pipeLimit)
      throw std::runtime_error(
          "it goes on for longer than the tensor could; give a regular file");
    copy->resize(had + kChunk);
    copy->resize(had + std::fread(copy->data() + had, 1, kChunk, file.get()));
    checkErrno(!std::ferror(file.get()));
  }
  contents = *copy;
  owner = std::move(copy);
}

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
      attempt(file.first, [&] { write(open(file.first, "wb"), file.second); });

  DeferredSignals deferred;
  std::list<Draft> drafts;
  for (const auto &file : files)
    if (!isStream(file.first))
      attempt(file.first,
              [&] { drafts.emplace_back(file.first).fill(file.second); });
  for (const Draft &draft : drafts)
    attempt(draft.target, [&] { draft.commit(); });
}

} // namespace meshattn::run
