//===- Module.cpp - meshattn._native --------------------------------------===//
//
// The two C interfaces as Python classes. _native.pyi describes them.
//
//===----------------------------------------------------------------------===//

#include "Batch.h"
#include "DLPack.h"
#include "Kind.h"
#include "Rank.h"

#include "meshattn-c/Compiler.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <dlfcn.h>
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
             nb::object planned = nb::none();
             if (stage == MeshAttnStagePlan)
               planned = nb::cast(Planned{std::move(result.compiled)});
             return nb::make_tuple(
                 nb::make_tuple(nb::bytes(output, size),
                                decode(meshattnCompiledGetPlanJson(compiled)),
                                decode(meshattnCompiledGetPlanText(compiled)),
                                planned),
                 diagnostics);
           })
      .def("cache_counts", [](const Compiler &self) {
        MeshAttnCacheCounts counts{sizeof counts};
        meshattnCompilerGetCacheCounts(self.handle.get(), &counts);
        return nb::make_tuple(counts.built, counts.fromMemory, counts.fromDisk);
      });
}

template <typename Describe>
nb::tuple tupleOf(size_t first, size_t last, const Describe &describe) {
  nb::list items;
  for (size_t i = first; i < last; ++i)
    items.append(describe(i));
  return nb::tuple(items);
}

nb::tuple shapeOf(const int64_t *sizes, size_t count) {
  return tupleOf(0, count, [&](size_t d) { return sizes[d]; });
}

nb::tuple describeAll(const Artifact &artifact, size_t first, size_t last) {
  return tupleOf(first, last, [&](size_t slot) {
    MeshAttnTensorInfo info = artifact.describe(slot);
    return nb::make_tuple(decode(info.name), static_cast<int>(info.type),
                          shapeOf(info.shape, info.dimensionCount));
  });
}

nb::tuple sizeNames(const Artifact &artifact) {
  return tupleOf(0, artifact.info.sizeCount,
                 [&](size_t i) { return decode(artifact.info.sizeNames[i]); });
}

/// A new NumPy array, which `fill` is given.
template <typename Fill>
nb::object makeIndices(int64_t count, const Fill &fill) {
  nb::object array =
      nb::module_::import_("numpy").attr("empty")(count, "int64");
  check(fill(nb::cast<nb::ndarray<int64_t>>(array).data()));
  return array;
}

int64_t shardSize(int order, int64_t size, int32_t pieceCount) {
  int64_t count = 0;
  checkSizes(meshattnOrderGetIndices(static_cast<MeshAttnOrder>(order), size,
                                     pieceCount, 0, &count, nullptr));
  return count;
}

void bindArtifact(nb::module_ &module) {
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
                     return describeAll(self, 0, self.info.argumentCount);
                   })
      .def_prop_ro("results",
                   [](const Artifact &self) {
                     return describeAll(self, self.info.argumentCount,
                                        self.slotCount());
                   })
      .def_prop_ro("shard_shapes",
                   [](const Artifact &self) {
                     return tupleOf(0, self.slotCount(), [&](size_t slot) {
                       MeshAttnTensorInfo info = self.describe(slot);
                       return shapeOf(info.shardShape, info.dimensionCount);
                     });
                   })
      .def_prop_ro("orders",
                   [](const Artifact &self) {
                     return tupleOf(0, self.slotCount(), [&](size_t slot) {
                       MeshAttnTensorInfo info = self.describe(slot);
                       return tupleOf(0, info.dimensionCount, [&](size_t d) {
                         return static_cast<int>(info.orders[d]);
                       });
                     });
                   })
      .def_prop_ro(
          "layout_argument",
          [](const Artifact &self) { return self.info.layoutArgument; })
      .def_prop_ro("size_names", sizeNames)
      .def_prop_ro("sizes",
                   [](const Artifact &self) {
                     return shapeOf(self.info.sizes, self.info.sizeCount);
                   })
      .def("bind", &Artifact::bind, nb::arg().none(),
           nb::arg("sizes") = nb::none())
      .def("indices", [](const Artifact &self, size_t slot, int32_t rank,
                         size_t dimension) {
        MeshAttnTensorInfo info = self.describe(slot);
        return makeIndices(
            dimension < info.dimensionCount ? info.shardShape[dimension] : 0,
            [&](int64_t *indices) {
              return meshattnTensorGetIndices(self.tensorAt(slot), rank,
                                              dimension, indices);
            });
      });

  module.def("groups", [](const std::vector<std::pair<int32_t, int32_t>> &pairs,
                          uint32_t rankCount) {
    std::vector<MeshAttnDigit> digits;
    digits.reserve(pairs.size());
    for (auto [stride, each] : pairs)
      digits.push_back({stride, each});
    std::vector<int32_t> ranks(rankCount);
    check(meshattnDigitsGetGroups(digits.data(), digits.size(),
                                  static_cast<int32_t>(rankCount),
                                  ranks.data()));
    size_t size = 1;
    for (MeshAttnDigit digit : digits)
      size *= digit.size;
    return tupleOf(0, rankCount / size, [&](size_t group) {
      return tupleOf(group * size, (group + 1) * size,
                     [&](size_t i) { return ranks[i]; });
    });
  });
  module.def("shard_size", shardSize);
  module.def("order_indices", [](int order, int64_t size, int32_t pieceCount,
                                 int32_t piece) {
    int64_t count = shardSize(order, size, pieceCount);
    return makeIndices(count, [&](int64_t *indices) {
      return meshattnOrderGetIndices(static_cast<MeshAttnOrder>(order), size,
                                     pieceCount, piece, &count, indices);
    });
  });
}

/// A fork's child has lost OpenMP's threads, and would wait for them.
bool isForked = false;

/// That which PyTorch has loaded, if any.
MeshAttnParallel findOpenMp() {
  return isForked ? nullptr
                  : reinterpret_cast<MeshAttnParallel>(
                        dlsym(RTLD_DEFAULT, "GOMP_parallel"));
}

void bindRank(nb::module_ &module) {
  pthread_atfork(nullptr, nullptr, [] { isForked = true; });
  nb::class_<Collective>(module, "Collective")
      .def_prop_ro(
          "kind",
          [](const Collective &self) { return static_cast<int>(self.kind); })
      .def_prop_ro(
          "type",
          [](const Collective &self) { return static_cast<int>(self.type); })
      .def_prop_ro("reduction",
                   [](const Collective &self) {
                     return static_cast<int>(self.reduction);
                   })
      .def_ro("members", &Collective::ranks)
      .def_ro("member_count", &Collective::memberCount)
      .def_ro("send_to", &Collective::sendTo)
      .def_ro("receive_from", &Collective::receiveFrom)
      .def_prop_ro("source",
                   [](const Collective &self) {
                     return reinterpret_cast<uintptr_t>(self.source);
                   })
      .def_ro("source_bytes", &Collective::sourceBytes)
      .def_prop_ro("target",
                   [](const Collective &self) {
                     return reinterpret_cast<uintptr_t>(self.target);
                   })
      .def_ro("target_bytes", &Collective::targetBytes)
      .def_prop_ro("stream",
                   [](const Collective &self) {
                     return reinterpret_cast<uintptr_t>(self.stream);
                   })
      .def_ro("stream_index", &Collective::streamIndex)
      .def_ro("followers", &Collective::followers)
      .def_ro("send_bytes", &Collective::sent)
      .def_ro("receive_bytes", &Collective::received);

  nb::class_<RankSession>(module, "RankSession")
      .def("__init__",
           [](RankSession *self, int device, int32_t ordinal, int32_t threads,
              int32_t rank, int32_t rankCount, int64_t spare) {
             new (self)
                 RankSession({.device = static_cast<MeshAttnDeviceKind>(device),
                              .rankCount = rankCount,
                              .firstRank = rank,
                              .threadCount = threads,
                              .deviceOrdinals = &ordinal,
                              .spareMultiprocessors = spare,
                              .parallel = findOpenMp()});
           })
      .def_prop_ro("target", [](const RankSession &self) {
        return static_cast<int>(self.bestTarget());
      });

  nb::class_<RankProgram>(module, "RankProgram")
      .def(
          "__init__",
          [](RankProgram *self, RankSession &session, const nb::bytes &bytes) {
            new (self) RankProgram(session, {bytes.c_str(), bytes.size()});
          },
          nb::keep_alive<1, 2>())
      .def_ro("artifact", &RankProgram::artifact)
      .def_prop_ro(
          "size_names",
          [](const RankProgram &self) { return sizeNames(self.artifact); })
      .def("run", &RankProgram::run, nb::arg(), nb::arg(),
           nb::arg("workspace") = nb::none(), nb::arg("stream") = 0,
           nb::arg("communicate") = nb::none());
}

void bindRuntime(nb::module_ &module) {
  nb::class_<Session>(module, "Session")
      .def("__init__",
           [](Session *self, int device, int32_t rankCount) {
             new (self)
                 Session({.device = static_cast<MeshAttnDeviceKind>(device),
                          .rankCount = rankCount});
           })
      .def_prop_ro("best_target", [](const Session &self) {
        return static_cast<int>(self.bestTarget);
      });

  nb::class_<Buffer>(module, "Buffer")
      .def(nb::init<const Session &, const Artifact &, size_t>())
      .def_prop_ro("shape",
                   [](const Buffer &self) {
                     return shapeOf(self.shape.data(), self.shape.size());
                   })
      .def("set_layout", &Buffer::setLayout)
      .def("clear", &Buffer::clear)
      .def("copy_within",
           [](Buffer &self, const Shape &from, const Shape &to,
              const Shape &extents) {
             for (const Shape *each : {&from, &to, &extents})
               if (each->size() != self.shape.size())
                 throw std::invalid_argument(
                     "a box lacks its tensor's dimensions");
             WithoutGil unlocked;
             checkSizes(meshattnBufferCopyWithin(self.get(), from.data(),
                                                 to.data(), extents.data()));
           })
      .def("scatter", &Buffer::scatter)
      .def("gather", &Buffer::gather);

  nb::class_<Program>(module, "Program")
      .def(nb::init<const Session &, const Artifact &>(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def_ro("workspace_bytes", &Program::workspaceBytes)
      .def("run", &Program::run, nb::arg(), nb::arg("bound") = nb::none());

  module.def("load_library", [](const nb::bytes &name, const nb::bytes &path) {
    if (!dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD) &&
        !dlopen(path.c_str(), RTLD_NOW))
      throw Error(dlerror());
  });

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
  bindBatch(module);
  bindCompiler(module);
  bindArtifact(module);
  bindRuntime(module);
  bindRank(module);
  bindDLPack(module);
  bindKind(module);
}
