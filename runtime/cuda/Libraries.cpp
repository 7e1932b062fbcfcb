#include "cuda/Libraries.h"

#include "core/Library.h"

#include <filesystem>

namespace meshattn::runtime {
using namespace cuda;
namespace {

constexpr const char *kUseEmulator =
    "to run without a GPU, use the emulator (--emulate)";

Library openEmulator() {
#ifdef MESHATTN_EMULATOR_X86_64_V3
  // Checked here, since merely loading the library runs its code.
  if (!__builtin_cpu_supports("x86-64-v3"))
    fail(MeshAttnCodeUnsupported,
         "this build of the emulator needs a processor with AVX2, FMA and F16C "
         "(x86-64-v3); build meshattn from source on this machine");
#endif
  Dl_info self{};
  dladdr(reinterpret_cast<void *>(&openEmulator), &self);
  auto directory =
      std::filesystem::path(self.dli_fname ? self.dli_fname : "").parent_path();
  return {directory / "libmeshattn_emulator.so", "the emulator",
          "it belongs beside libmeshattn_runtime.so"};
}

Driver bindDriver(const Library &library) {
  Driver driver;
  bool required = true;
#define BIND(name, parameters) library.bind(driver.name, #name, required);
  MESHATTN_CUDA_FUNCTIONS(BIND)
  required = false;
  MESHATTN_CUDA_OPTIONAL_FUNCTIONS(BIND)
#undef BIND
  try {
    driver.check(driver.cuInit(0), "start the CUDA driver");
  } catch (const Error &error) {
    fail(MeshAttnCodeUnavailable, error.what(), "; ", kUseEmulator);
  }
  return driver;
}

NcclApi bindNccl(const Library &library) {
  NcclApi nccl;
  bool required = true;
#define BIND(result, name, parameters) library.bind(nccl.name, #name, required);
  MESHATTN_NCCL_FUNCTIONS(BIND)
  required = false;
  MESHATTN_NCCL_OPTIONAL_FUNCTIONS(BIND)
#undef BIND
  return nccl;
}

} // namespace

const Driver &Driver::get(bool emulated) {
  if (emulated) {
    static const Driver emulator = bindDriver(openEmulator());
    return emulator;
  }
  static const Driver driver =
      bindDriver({"libcuda.so.1", "the CUDA driver",
                  concat("install NVIDIA's driver or, ", kUseEmulator)});
  return driver;
}

void Driver::check(CUresult result, const char *action,
                   const char *detail) const {
  if (result == CUDA_SUCCESS)
    return;
  const char *name = nullptr, *text = nullptr;
  cuGetErrorName(result, &name);
  cuGetErrorString(result, &text);
  fail(result == CUDA_ERROR_OUT_OF_MEMORY ? MeshAttnCodeOutOfMemory
                                          : MeshAttnCodeDevice,
       "cannot ", action, ": ",
       *detail ? detail
       : text  ? text
               : "unknown error",
       " (", name ? name : std::to_string(result), ")",
       result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION
           ? "; update the NVIDIA driver"
           : "");
}

int Driver::deviceCount() const {
  int count = 0;
  check(cuDeviceGetCount(&count), "count the GPUs");
  if (count == 0)
    fail(MeshAttnCodeUnavailable, "the CUDA driver sees no GPU; ",
         kUseEmulator);
  return count;
}

const NcclApi &getNccl(bool emulated) {
  if (emulated) {
    static const NcclApi emulator = bindNccl(openEmulator());
    return emulator;
  }
  static const NcclApi nccl =
      bindNccl({getSetting("MESHATTN_NCCL_LIBRARY", "libnccl.so.2"), "NCCL",
                "set MESHATTN_NCCL_LIBRARY to its path, or choose the "
                "in-process communicator"});
  return nccl;
}

} // namespace meshattn::runtime
