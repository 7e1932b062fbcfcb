//===- Module.cpp - meshattn._native --------------------------------------===//
//
// The two C interfaces as Python classes. _native.pyi describes them.
//
//===----------------------------------------------------------------------===//

#include "Program.h"

#include "meshattn-c/Compiler.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <pthread.h>
#include <shared_mutex>
#include <span>

namespace nb = nanobind;
using namespace meshattn::python;

namespace {

/// Compilations share this and a fork takes it, so that a child never inherits
/// one of LLVM's locks from a thread that it does not have.
std::shared_mutex compiling;

/// Messages quote the source, which need not be UTF-8.
nb::object decode(std::string_view text) {
  PyObject *decoded = PyUnicode_DecodeUTF8(
      text.data(), static_cast<Py_ssize_t>(text.size()), "replace");
  if (!decoded)
    throw nb::python_error();
  return nb::steal(decoded);
}

struct Compilation {
  Handle<MeshAttnCompiled, meshattnCompiledDestroy> compiled;
  struct Diagnostic {
    bool isError;
    std::string location, message;
  };
  std::vector<Diagnostic> diagnostics;
};

struct Compiler {
  Compilation compile(const nb::bytes &source, const std::string &name,
                      const std::string &target, const nb::bytes &tuning,
                      bool grad, int stage) const {
    Compilation result;
    MeshAttnCompileOptions options{
        .size = sizeof options,
        .target = target.c_str(),
        .stage = static_cast<MeshAttnStage>(stage),
        .sourceName = name.c_str(),
        .diagnose =
            [](void *context, MeshAttnSeverity severity, const char *location,
               const char *message) {
              static_cast<Compilation *>(context)->diagnostics.push_back(
                  {severity == MeshAttnSeverityError, location, message});
            },
        .context = &result,
        .grad = grad,
        .tuningFile = tuning.c_str()};
    std::string_view text(source.c_str(), source.size());
    WithoutGil unlocked;
    std::shared_lock lock(compiling);
    result.compiled.reset(
        meshattnCompile(handle.get(), text.data(), text.size(), &options));
    return result;
  }

  Handle<MeshAttnCompiler, meshattnCompilerDestroy> handle{
      meshattnCompilerCreate(nullptr)};
};

void bindCompiler(nb::module_ &module) {
  pthread_atfork([] { compiling.lock(); }, [] { compiling.unlock(); },
                 [] { std::construct_at(&compiling); });

  nb::class_<Compiler>(module, "Compiler")
      .def(nb::init<>())
      .def("compile",
           [](const Compiler &self, const nb::bytes &source,
              const std::string &name, const std::string &target,
              const nb::bytes &tuning, bool grad, int stage) {
             Compilation result =
                 self.compile(source, name, target, tuning, grad, stage);
             nb::list diagnostics;
             for (const auto &[isError, location, message] : result.diagnostics)
               diagnostics.append(
                   nb::make_tuple(isError, decode(location), decode(message)));
             const MeshAttnCompiled *compiled = result.compiled.get();
             if (!compiled)
               return nb::make_tuple(nb::none(), diagnostics);
             size_t size = 0;
             const char *output = meshattnCompiledGetOutput(compiled, &size);
             return nb::make_tuple(
                 nb::make_tuple(nb::bytes(output, size),
                                decode(meshattnCompiledGetPlanJson(compiled)),
                                decode(meshattnCompiledGetPlanText(compiled))),
                 diagnostics);
           })
      .def("cache_counts", [](const Compiler &self) {
        MeshAttnCacheCounts counts{sizeof counts};
        meshattnCompilerGetCacheCounts(self.handle.get(), &counts);
        return nb::make_tuple(counts.built, counts.fromMemory, counts.fromDisk);
      });
}

nb::list describeAll(const MeshAttnTensor *const *tensors, size_t count) {
  nb::list all;
  for (const MeshAttnTensor *tensor : std::span(tensors, count)) {
    MeshAttnTensorInfo info = describe(tensor);
    all.append(nb::make_tuple(
        decode(info.name), static_cast<int>(info.type),
        std::vector(info.shape, info.shape + info.dimensionCount)));
  }
  return all;
}

void bindRuntime(nb::module_ &module) {
  nb::class_<Artifact>(module, "Artifact")
      .def("__init__",
           [](Artifact *self, const nb::bytes &bytes) {
             new (self) Artifact({bytes.c_str(), bytes.size()});
           })
      .def_prop_ro("target",
                   [](const Artifact &self) {
                     return static_cast<int>(self.info.target);
                   })
      .def_prop_ro("rank_count",
                   [](const Artifact &self) { return self.info.rankCount; })
      .def_prop_ro(
          "workspace_bytes",
          [](const Artifact &self) { return self.info.workspaceBytes; })
      .def_prop_ro("arguments",
                   [](const Artifact &self) {
                     return describeAll(self.info.arguments,
                                        self.info.argumentCount);
                   })
      .def_prop_ro("results", [](const Artifact &self) {
        return describeAll(self.info.results, self.info.resultCount);
      });

  nb::class_<Session>(module, "Session")
      .def("__init__",
           [](Session *self, int device, int32_t rankCount) {
             new (self)
                 Session(static_cast<MeshAttnDeviceKind>(device), rankCount);
           })
      .def_prop_ro("best_target", [](const Session &self) {
        return static_cast<int>(self.bestTarget);
      });

  nb::class_<Buffer>(module, "Buffer")
      .def(nb::init<const Session &, const Artifact &, size_t>())
      .def("clear", &Buffer::clear)
      .def("scatter", &Buffer::scatter)
      .def("gather", &Buffer::gather);

  nb::class_<Program>(module, "Program")
      .def(nb::init<const Session &, const Artifact &>(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("run", &Program::run);

  module.def(
      "register_step", [](const std::string &name, const Artifact &artifact) {
        check(meshattnXlaRegisterStep(name.c_str(), artifact.handle.get()));
      });
  module.def("release_step", [](const std::string &name) {
    WithoutGil unlocked;
    check(meshattnXlaReleaseStep(name.c_str()));
  });
  module.def("xla_handler", [](int device) {
    void *handler = nullptr;
    check(meshattnXlaGetHandler(static_cast<MeshAttnDeviceKind>(device),
                                &handler));
    return nb::capsule(handler);
  });
}

} // namespace

NB_MODULE(_native, module) {
  // Daemon threads and children of a fork rightly leave objects behind.
  nb::set_leak_warnings(false);
  nb::exception<Error> error(module, "Error");
  error.attr("__module__") = "meshattn";
  error.attr("__doc__") = "Any failure but a bad argument.";
  bindCompiler(module);
  bindRuntime(module);
}
