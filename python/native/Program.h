//===- Program.h - Running an artifact on host arrays and buffers ---------===//
//
// Where each shard of an array is a dense, aligned slice of it, the CPU works
// on the array itself. Any other array is scattered to a buffer, or gathered
// from one, that lasts for the run. A Buffer can take an array's place, and
// stays on the devices.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_PYTHON_NATIVE_PROGRAM_H
#define MESHATTN_PYTHON_NATIVE_PROGRAM_H

#include "Handle.h"

#include <atomic>
#include <string_view>
#include <vector>

namespace meshattn::python {

struct Artifact {
  explicit Artifact(std::string_view bytes);

  Handle<MeshAttnArtifact, meshattnArtifactDestroy> handle;
  MeshAttnArtifactInfo info{sizeof info};
};

MeshAttnTensorInfo describe(const MeshAttnTensor *tensor);

struct Session {
  Session(MeshAttnDeviceKind device, int32_t rankCount);

  MeshAttnDeviceKind device;
  MeshAttnTarget bestTarget = MeshAttnTargetCpu;
  Handle<MeshAttnSession, meshattnSessionDestroy> handle;
};

/// A global tensor on a session's devices.
class Buffer {
public:
  /// It fits the artifact's `slot`, which counts arguments and then results.
  Buffer(const Session &session, const Artifact &artifact, size_t slot);
  ~Buffer();

  void clear();
  void scatter(nanobind::handle array);
  void gather(nanobind::handle array);
  MeshAttnBuffer *get() const { return handle.get(); }

private:
  std::vector<int64_t> shape;
  uint64_t elementBytes;
  Handle<MeshAttnBuffer, meshattnBufferDestroy> handle;
};

class Program {
public:
  /// Both must outlive it.
  Program(const Session &session, const Artifact &artifact);
  ~Program();

  /// `arrays` are the arguments, then the results, each an array or a Buffer.
  /// Returns how many of them had to be copied. A signal handler that raises
  /// cancels whatever the session is running, so callers take turns on a
  /// session.
  size_t run(const std::vector<nanobind::object> &arrays);

private:
  /// An argument or a result.
  struct Slot {
    const MeshAttnTensor *tensor;
    MeshAttnTensorInfo info;
    /// By rank, where its shard starts in a dense array. Empty if the program
    /// cannot work there.
    std::vector<size_t> offsets;
  };
  class Binding;

  void execute(std::vector<Binding> &bindings,
               const std::atomic<bool> &interrupted);
  void executeInterruptibly(std::vector<Binding> &bindings);

  const Session &session;
  size_t argumentCount;
  std::vector<Slot> slots;
  /// Whether a run is over before anyone could want to interrupt it.
  bool brief;
  Handle<MeshAttnProgram, meshattnProgramDestroy> handle;
};

} // namespace meshattn::python

#endif // MESHATTN_PYTHON_NATIVE_PROGRAM_H
