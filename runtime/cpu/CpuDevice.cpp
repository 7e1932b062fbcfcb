#include "cpu/CpuDevice.h"

#include "core/Artifact.h"
#include "core/Error.h"
#include "cpu/BlockCache.h"
#include "cpu/Host.h"
#include "cpu/TaskPool.h"

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <system_error>
#include <unistd.h>

namespace meshattn::runtime {
namespace {

struct CpuEvent : Event {
  std::chrono::steady_clock::time_point time;
};

struct CpuKernel : Kernel {
  TaskFunction function = nullptr;
};

/// A file in memory, for as long as dlopen needs it.
class MemoryFile {
public:
  MemoryFile() : descriptor(memfd_create("meshattn-kernel", MFD_CLOEXEC)) {
    check(descriptor >= 0);
  }
  MemoryFile(const MemoryFile &) = delete;
  ~MemoryFile() { close(descriptor); }

  void append(std::string_view bytes) const {
    while (!bytes.empty()) {
      ssize_t written = write(descriptor, bytes.data(), bytes.size());
      check(written > 0);
      bytes.remove_prefix(written);
    }
  }

  /// dlopen takes a path that it has seen for the library it loaded then, and
  /// descriptors are reused. So the path spells the file's inode number, in
  /// components that lead nowhere.
  std::string uniquePath() const {
    struct stat status{};
    check(fstat(descriptor, &status) == 0);
    std::string path = "/proc/self/fd/";
    for (ino_t bits = status.st_ino; bits != 0; bits >>= 1)
      path += bits & 1 ? "./" : "/";
    return path + std::to_string(descriptor);
  }

private:
  static void check(bool succeeded) {
    if (!succeeded)
      fail(MeshAttnCodeUnavailable, "cannot put a kernel in a memory file: ",
           std::generic_category().message(errno));
  }

  int descriptor;
};

class CpuImage : public Image {
public:
  CpuImage(std::string_view code, TaskPool &pool) : pool(pool) {
    MemoryFile file;
    file.append(code);
    std::string path = file.uniquePath();
    library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (library)
      return;
    std::string_view reason = dlerror();
    if (reason.starts_with(path + ": "))
      reason.remove_prefix(path.size() + 2);
    fail(MeshAttnCodeInvalidArtifact, "cannot load a CPU kernel: ", reason);
  }
  ~CpuImage() override { dlclose(library); }

  std::unique_ptr<Kernel> findKernel(const format::Kernel &stored) override {
    auto kernel = std::make_unique<CpuKernel>();
    kernel->function =
        reinterpret_cast<TaskFunction>(dlsym(library, stored.name()->c_str()));
    verify(kernel->function != nullptr, "kernel ", stored.name()->c_str(),
           " is not in its image");
    pool.reserveScratch(stored.scratch_bytes());
    return kernel;
  }

private:
  TaskPool &pool;
  void *library;
};

class CpuStream : public Stream {
public:
  explicit CpuStream(TaskPool &pool) : pool(pool) {}

  void launch(const Kernel &kernel, int64_t blocks,
              std::span<int64_t> parameters, std::span<EncodedMap *const>,
              uint64_t bytes) override {
    constexpr uint64_t kBriefBytes = 128 << 10;
    pool.run(static_cast<const CpuKernel &>(kernel).function, parameters.data(),
             blocks, /*mayBeBrief=*/bytes > 0 && bytes <= kBriefBytes);
  }
  void copy(void *target, const void *source, size_t bytes) override {
    std::memcpy(target, source, bytes);
  }
  void fill(void *target, uint8_t byte, size_t bytes) override {
    std::memset(target, byte, bytes);
  }
  void upload(void *target, size_t,
              const std::function<void(void *)> &produce) override {
    produce(target);
  }
  void download(const void *source, size_t,
                const std::function<void(const void *)> &consume) override {
    consume(source);
  }
  void record(Event &event) override {
    static_cast<CpuEvent &>(event).time = std::chrono::steady_clock::now();
  }
  void wait(const Event &) override {}
  bool isIdle() override { return true; }
  void *handle() const override { return nullptr; }
  void redirect(std::optional<void *> handle) override {
    require(!handle, "a CPU session takes no streams");
  }

private:
  TaskPool &pool;
};

class CpuDevice : public Device {
public:
  CpuDevice(int threadCount, Pulse &pulse, MeshAttnParallel parallel)
      : description(concat("CPU (", threadCount,
                           threadCount == 1 ? " thread)" : " threads)")),
        pool(threadCount, pulse, parallel) {}

  const std::string &name() const override { return description; }

  format::Target bestTarget() const override { return format::Target::Cpu; }

  void checkRuns(const format::Program &program) const override {
    require(program.target() == format::Target::Cpu,
            "the artifact is for a GPU, but the session is on the CPU");
    std::string architecture =
        flatbuffers::GetString(program.cpu_architecture());
    if (architecture != hostArchitecture())
      fail(MeshAttnCodeUnsupported, "the artifact is for the architecture '",
           architecture, "', but this machine is ", hostArchitecture(),
           "; compile it again here");
    for (const flatbuffers::String *feature : Items(program.cpu_features()))
      if (!hostHasFeature(feature->c_str()))
        fail(MeshAttnCodeUnsupported, "the artifact uses the CPU feature '",
             feature->c_str(),
             "', which this machine lacks; compile it again here");
  }

  void checkMemory(double bytes) const override { checkHostMemory(bytes); }

  Memory allocate(size_t bytes) override { return blocks->allocate(bytes); }
  Memory reuse(size_t bytes) override { return blocks->reuse(bytes); }

  std::unique_ptr<Image> loadImage(const std::string &code) override {
    return std::make_unique<CpuImage>(code, pool);
  }
  std::unique_ptr<Stream> createStream(bool) override {
    return std::make_unique<CpuStream>(pool);
  }
  std::unique_ptr<Event> createEvent(bool) override {
    return std::make_unique<CpuEvent>();
  }

  bool isReached(const Event &) const override { return true; }

  double secondsBetween(const Event &start, const Event &end) const override {
    return std::chrono::duration<double>(
               static_cast<const CpuEvent &>(end).time -
               static_cast<const CpuEvent &>(start).time)
        .count();
  }

private:
  std::string description;
  std::shared_ptr<BlockCache> blocks = std::make_shared<BlockCache>();
  TaskPool pool;
};

} // namespace

std::unique_ptr<Device> createCpuDevice(int threadCount, Pulse &pulse,
                                        MeshAttnParallel parallel) {
  return std::make_unique<CpuDevice>(threadCount, pulse, parallel);
}

} // namespace meshattn::runtime
