#include "meshattn/Compiler/KernelCache.h"

#include "Compiler/KernelSources.inc"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Config/llvm-config.h"
#include "llvm/Support/BLAKE3.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/Path.h"
#include "llvm/Support/Process.h"
#include "llvm/Support/Threading.h"

#include <filesystem>
#include <fstream>

using namespace llvm;
namespace stdfs = std::filesystem;

namespace meshattn {

/// Only files that start like this are ours to remove.
static constexpr StringLiteral kPrefix = "meshattn-kernel-";

static std::string digest(ArrayRef<StringRef> parts) {
  BLAKE3 hash;
  for (StringRef part : parts) {
    hash.update(utostr(part.size()) + ":");
    hash.update(part);
  }
  return toHex(hash.final<16>(), /*LowerCase=*/true);
}

CacheOptions CacheOptions::fromEnvironment() {
  CacheOptions options;
  SmallString<128> home;
  if (auto directory = sys::Process::GetEnv("MESHATTN_CACHE_DIR"))
    options.directory = *directory;
  else if (sys::path::cache_directory(home))
    options.directory = (home + "/meshattn").str();
  if (auto bytes = sys::Process::GetEnv("MESHATTN_CACHE_BYTES"))
    to_integer(*bytes, options.diskBytes, 10);
  return options;
}

std::string KernelCache::key(StringRef declaration,
                             const kernels::Target &target) {
  return digest({kKernelSourcesDigest, LLVM_VERSION_STRING, target.name(),
                 target.triple, target.processor, join(target.features, ","),
                 declaration});
}

std::optional<std::string> KernelCache::lookup(StringRef key) {
  {
    std::scoped_lock lock(mutex);
    if (auto entry = entries.find(key); entry != entries.end()) {
      entry->second.lastUse = ++clock;
      ++totals.fromMemory;
      return entry->second.image;
    }
  }
  std::optional<std::string> image = read(key);
  if (image)
    remember(key, *image, totals.fromDisk);
  return image;
}

void KernelCache::store(StringRef key, StringRef image) {
  remember(key, image, totals.built);
  write(key, image);
}

KernelCache::Counts KernelCache::counts() const {
  std::scoped_lock lock(mutex);
  return totals;
}

void KernelCache::remember(StringRef key, StringRef image, uint64_t &count) {
  std::scoped_lock lock(mutex);
  ++count;
  if (entries.try_emplace(key, Entry{image.str(), ++clock}).second)
    heldBytes += image.size();
  while (heldBytes > options.memoryBytes) {
    auto oldest = min_element(entries, [](const auto &left, const auto &right) {
      return left.second.lastUse < right.second.lastUse;
    });
    heldBytes -= oldest->second.image.size();
    entries.erase(oldest);
  }
}

std::string KernelCache::pathOf(StringRef key) const {
  return (options.directory + "/" + kPrefix + key).str();
}

// A file is a digest of the key and the image, a newline, and the image.
std::optional<std::string> KernelCache::read(StringRef key) const {
  std::string path = pathOf(key);
  if (options.directory.empty() || !sys::fs::is_regular_file(path))
    return std::nullopt;
  auto file = MemoryBuffer::getFileAsStream(path);
  if (!file)
    return std::nullopt;
  auto [check, image] = (*file)->getBuffer().split('\n');
  if (check != digest({key, image}))
    return std::nullopt;
  std::error_code ignored;
  stdfs::last_write_time(path, stdfs::file_time_type::clock::now(), ignored);
  return image.str();
}

// LLVM's own atomic files install signal handlers, which a library must not.
void KernelCache::write(StringRef key, StringRef image) const {
  if (options.directory.empty() ||
      sys::fs::create_directories(options.directory, /*IgnoreExisting=*/true,
                                  sys::fs::owner_all))
    return;
  std::string path = pathOf(key);
  std::string draft = path + "." + utostr(sys::Process::getProcessId()) + "." +
                      utostr(get_threadid());
  std::ofstream stream(draft, std::ios::binary);
  stream << digest({key, image}) << '\n' << std::string_view(image);
  stream.close();
  std::error_code ignored;
  if (!stream || sys::fs::rename(draft, path))
    stdfs::remove(draft, ignored);
  prune();
}

void KernelCache::prune() const {
  std::vector<std::tuple<sys::TimePoint<>, uint64_t, std::string>> files;
  uint64_t bytes = 0;
  std::error_code error;
  for (sys::fs::directory_iterator file(options.directory, error), end;
       !error && file != end; file.increment(error)) {
    ErrorOr<sys::fs::basic_file_status> status = file->status();
    if (!status || !sys::path::filename(file->path()).starts_with(kPrefix))
      continue;
    files.emplace_back(status->getLastModificationTime(), status->getSize(),
                       file->path());
    bytes += status->getSize();
  }
  llvm::sort(files);
  for (const auto &[time, size, path] : files) {
    if (bytes <= options.diskBytes)
      break;
    stdfs::remove(path, error);
    bytes -= size;
  }
}

} // namespace meshattn
