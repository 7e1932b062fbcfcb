//===- Device.h - What a program needs from a device ----------------------===//
//
// The interface is CUDA's: work is issued on streams, and events order streams.
// The CPU implements it synchronously, doing each piece of work as it is
// issued. Several ranks may share a device, each with its own streams.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_CORE_DEVICE_H
#define MESHATTN_RUNTIME_CORE_DEVICE_H

#include "core/TensorMap.h"

#include <array>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace meshattn::runtime {

/// Device memory. Only on the CPU can the host read it.
using Memory = std::unique_ptr<std::byte, std::function<void(std::byte *)>>;

/// An object that only the kind of device that made it can look into.
struct DeviceObject {
  DeviceObject() = default;
  DeviceObject(const DeviceObject &) = delete;
  DeviceObject &operator=(const DeviceObject &) = delete;
  virtual ~DeviceObject() = default;
};

struct Event : DeviceObject {};

/// An entry of an image, which must outlive it.
struct Kernel : DeviceObject {};

/// A tensor map with its address, in the driver's own encoding.
struct alignas(128) EncodedMap {
  std::array<uint64_t, 16> opaque;
};

/// Loaded code.
struct Image : DeviceObject {
  virtual std::unique_ptr<Kernel> findKernel(const format::Kernel &kernel) = 0;
};

struct Stream : DeviceObject {
  /// `bytes` is the size of its buffers, a hint of how long it will take.
  virtual void launch(const Kernel &kernel, int64_t blocks,
                      std::span<int64_t> parameters,
                      std::span<EncodedMap *const> maps, uint64_t bytes) = 0;
  virtual void copy(void *target, const void *source, size_t bytes) = 0;
  virtual void fill(void *target, uint8_t byte, size_t bytes) = 0;
  /// Sets device memory to what `produce` writes in host memory, and waits.
  virtual void upload(void *target, size_t bytes,
                      const std::function<void(void *)> &produce) = 0;
  /// Shows `consume` device memory as host memory.
  virtual void download(const void *source, size_t bytes,
                        const std::function<void(const void *)> &consume) = 0;
  virtual void record(Event &event) = 0;
  /// Holds later work until the event's latest record so far is reached.
  virtual void wait(const Event &event) = 0;
  /// Whether all work is done. Fails if some of it did.
  virtual bool isIdle() = 0;
  /// Whether its work goes into a graph, which the caller will launch.
  virtual bool isCapturing() const { return false; }
  /// The native stream.
  virtual void *handle() const = 0;
  /// Uses the caller's native stream, or with none its own again.
  virtual void redirect(std::optional<void *> handle) = 0;
};

struct Device : DeviceObject {
  virtual const std::string &name() const = 0;
  /// Fails unless this device can run the program's kernels.
  virtual void checkRuns(const format::Program &program) const = 0;
  /// The target whose kernels suit it best.
  virtual format::Target bestTarget() const = 0;
  /// 0 if persistent kernels mean nothing to it.
  virtual int multiprocessorCount() const { return 0; }
  /// Only a device that runs Sm90 programs is asked.
  virtual EncodedMap encode(const format::TensorMap &, const MapShape &,
                            std::byte *) const {
    return {};
  }
  virtual void checkMemory(double bytes) const = 0;
  virtual Memory allocate(size_t bytes) = 0;
  /// Memory that it has kept from an earlier allocation, or null.
  virtual Memory reuse(size_t) { return nullptr; }
  virtual std::unique_ptr<Image> loadImage(const std::string &code) = 0;
  /// The blocks of an urgent stream's kernel get multiprocessors first.
  virtual std::unique_ptr<Stream> createStream(bool urgent = false) = 0;
  virtual std::unique_ptr<Event> createEvent(bool timed) = 0;
  /// Whether work before the event's latest record is no longer pending.
  virtual bool isReached(const Event &event) const = 0;
  /// Both are timed, and have been reached.
  virtual double secondsBetween(const Event &start, const Event &end) const = 0;
};

} // namespace meshattn::runtime

#endif // MESHATTN_RUNTIME_CORE_DEVICE_H
