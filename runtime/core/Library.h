//===- Library.h - A shared library that is opened at run time ------------===//
//
// One build runs with or without the CUDA driver, NCCL and MPI. None is ever
// closed.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_CORE_LIBRARY_H
#define MESHATTN_RUNTIME_CORE_LIBRARY_H

#include "core/Error.h"

#include <cstdlib>
#include <dlfcn.h>

namespace meshattn::runtime {

/// The environment variable's value, unless that is missing or empty.
inline const char *getSetting(const char *name, const char *fallback) {
  const char *value = std::getenv(name);
  return value && *value ? value : fallback;
}

class Library {
public:
  Library(std::string path, const char *what, const std::string &remedy,
          int scope = RTLD_LOCAL)
      : path(std::move(path)),
        handle(dlopen(this->path.c_str(), RTLD_NOW | scope)) {
    if (!handle)
      fail(MeshAttnCodeUnavailable, "cannot load ", what, " (", dlerror(),
           "); ", remedy);
  }

  template <typename Function>
  void bind(Function &function, const char *name, bool required) const {
    function = reinterpret_cast<Function>(dlsym(handle, name));
    if (!function && required)
      fail(MeshAttnCodeUnavailable, path, " has no function ", name,
           "; install a newer release");
  }

private:
  std::string path;
  void *handle;
};

} // namespace meshattn::runtime

#endif // MESHATTN_RUNTIME_CORE_LIBRARY_H
