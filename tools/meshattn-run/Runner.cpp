#include "Runner.h"

#include "Files.h"
#include "Launcher.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <iostream>
#include <numbers>
#include <numeric>
#include <set>
#include <sstream>
#include <unistd.h>
#include <utility>

namespace meshattn::run {
namespace {

template <typename T>
using Handle = std::unique_ptr<T, void (*)(T *)>;

void check(MeshAttnStatus *status) {
  Handle<MeshAttnStatus> owned(status, meshattnStatusDestroy);
  if (status)
    throw std::runtime_error(meshattnStatusGetMessage(status));
}

template <typename T, typename Create, typename... Arguments>
Handle<T> make(Create create, void (*destroy)(T *), Arguments... arguments) {
  T *handle = nullptr;
  check(create(arguments..., &handle));
  return {handle, destroy};
}

/// An argument or a result.
struct Tensor : MeshAttnTensorInfo {
  explicit Tensor(const MeshAttnTensor *handle)
      : MeshAttnTensorInfo{.size = sizeof(MeshAttnTensorInfo)}, handle(handle) {
    check(meshattnTensorGetInfo(handle, this));
    constexpr Encoding::Kind kKinds[] = {
        Encoding::Float,  Encoding::Float, Encoding::BFloat,
        Encoding::Signed, Encoding::Bool,  Encoding::Signed,
        Encoding::Signed, Encoding::E4M3,  Encoding::Float};
    encoding = {kKinds[type], elementBytes};
    sizes.assign(shape, shape + dimensionCount);
    for (int64_t size : sizes)
      count *= size;
  }

  bool varies() const {
    return std::any_of(dimensionNames, dimensionNames + dimensionCount,
                       [](const char *name) { return name != nullptr; });
  }
  /// Whether it has the shape at some sizes, as far as its fixed dimensions
  /// say.
  bool admits(std::span<const int64_t> other) const {
    for (size_t d = 0; d < std::min(dimensionCount, other.size()); ++d)
      if (!dimensionNames[d] && other[d] != shape[d])
        return false;
    return other.size() == dimensionCount;
  }
  std::string describePattern() const {
    if (!varies())
      return describeShape(sizes);
    std::string text;
    for (size_t d = 0; d < dimensionCount; ++d) {
      text += d == 0 ? "[" : ", ";
      text += dimensionNames[d] ? dimensionNames[d] : std::to_string(shape[d]);
    }
    return text + "]";
  }

  const MeshAttnTensor *handle;
  Encoding encoding{};
  std::vector<int64_t> sizes;
  uint64_t count = 1;
};

struct Input {
  std::string context;
  InputFile file;
  TensorView view{};
};

struct Output {
  std::filesystem::path file;
  /// In a safetensors file; otherwise empty.
  std::string name;
  std::vector<uint8_t> data;
};

/// Sums of sizes stop at a number that no machine has.
void addBytes(uint64_t &total, uint64_t bytes) {
  total = std::min(total + bytes, uint64_t{1} << 63);
}

Input openInput(const std::string &text, const Tensor &argument) {
  Input input{.context = text + " (argument " + argument.name + ")"};
  withContext(input.context, [&] {
    TensorPath path(text, TensorPath::Input);
    constexpr uint64_t kRoomForHeader = 1 << 20;
    auto freeBytes =
        static_cast<uint64_t>(sysconf(_SC_AVPHYS_PAGES)) * getpagesize();
    // Reading a pipe doubles the room that it has, and copies.
    input.file = InputFile(
        path.file,
        kRoomForHeader + (argument.varies() ? freeBytes / 4
                                            : sizeof(double) * argument.count));
    input.view = path.isSafetensors()
                     ? parseSafetensors(input.file.bytes(), path.name)
                     : parseNpy(input.file.bytes());
    if (!argument.admits(input.view.shape))
      throw std::runtime_error(
          "its shape is " + describeShape(input.view.shape) +
          ", but the program takes " + argument.describePattern());
    if (input.view.isUntyped && argument.encoding != input.view.encoding)
      throw std::runtime_error(
          "it holds untyped " + std::to_string(input.view.encoding.bytes) +
          "-byte elements, which are read only for an argument of " +
          input.view.encoding.name() + "; save it as float32");
  });
  return input;
}

/// Gives `count` of an argument's elements, from number `first` on.
using Source =
    std::function<std::vector<uint8_t>(uint64_t first, uint64_t count)>;

/// Asks `source` for this process's elements alone, a few at a time.
void scatter(MeshAttnBuffer *buffer, const Tensor &argument,
             const Source &source, const int64_t *strides) {
  std::pair context(&source, argument.elementBytes);
  auto read = [](void *opaque, int64_t offset, int64_t bytes,
                 void *target) -> MeshAttnStatus * {
    constexpr int64_t kBatchBytes = 1 << 18;
    auto [source, unit] = *static_cast<decltype(context) *>(opaque);
    try {
      for (int64_t done = 0; done < bytes; done += kBatchBytes)
        std::ranges::copy((*source)((offset + done) / unit,
                                    std::min(kBatchBytes, bytes - done) / unit),
                          static_cast<uint8_t *>(target) + done);
      return nullptr;
    } catch (const std::exception &error) {
      return meshattnStatusCreate(MeshAttnCodeInvalidArgument, error.what());
    }
  };
  check(meshattnBufferScatterFrom(buffer, read, &context, strides));
}

/// Output number `index` of SplitMix64, which needs none of those before it.
uint64_t randomBits(uint64_t seed, uint64_t index) {
  uint64_t bits = seed + (index + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
  return bits ^ bits >> 31;
}

/// The Box-Muller transform, on 24 bits from each half.
float toNormal(uint64_t bits) {
  float radius = static_cast<float>((bits >> 40) + 1) * 0x1p-24F,
        turn = static_cast<float>(bits & 0xFFFFFF) * 0x1p-24F;
  return std::sqrt(-2 * std::log(radius)) *
         std::cos(2 * std::numbers::pi_v<float> * turn);
}

/// Floats are standard normal. Integers are 0 or 1, which suits any index.
void scatterRandom(MeshAttnBuffer *buffer, const Tensor &argument,
                   uint64_t seed) {
  bool isFloat = argument.encoding.isFloat();
  auto source = [&](uint64_t first, uint64_t count) {
    std::vector<float> values(count);
    for (float &value : values) {
      uint64_t bits = randomBits(seed, first++);
      value = isFloat ? toNormal(bits) : static_cast<float>(bits & 1);
    }
    return convert({reinterpret_cast<const uint8_t *>(values.data()),
                    count * sizeof(float)},
                   kFloat32,
                   isFloat ? argument.encoding
                           : Encoding{Encoding::Signed, argument.elementBytes});
  };
  scatter(buffer, argument, source, nullptr);
}

/// Leaves each row's tokens in their order.
void scatterIdentity(MeshAttnBuffer *buffer, const Tensor &layout) {
  std::vector<int32_t> row(layout.count > 0 ? layout.sizes[1] : 0);
  std::iota(row.begin(), row.end(), 0);
  const int64_t strides[] = {0, sizeof(int32_t)};
  check(meshattnBufferScatter(buffer, row.data(), strides));
}

void scatterFile(MeshAttnBuffer *buffer, const Tensor &argument,
                 const TensorView &view) {
  std::vector<int64_t> columnMajor;
  columnMajor.reserve(view.shape.size());
  auto stride = static_cast<int64_t>(argument.elementBytes);
  for (int64_t size : view.shape)
    columnMajor.push_back(std::exchange(stride, stride * size));
  const int64_t *strides = view.fortranOrder ? columnMajor.data() : nullptr;
  if (view.encoding == argument.encoding &&
      view.encoding.kind != Encoding::Bool)
    return check(meshattnBufferScatter(buffer, view.data.data(), strides));
  auto source = [&](uint64_t first, uint64_t count) {
    size_t unit = view.encoding.bytes;
    return convert(view.data.subspan(first * unit, count * unit), view.encoding,
                   argument.encoding, first);
  };
  scatter(buffer, argument, source, strides);
}

class Runner {
public:
  explicit Runner(const Options &options)
      : options(options),
        artifact(make(meshattnArtifactLoadFile, meshattnArtifactDestroy,
                      options.artifact.c_str())) {
    readSignature();
    typicalSizes.assign(info.sizes, info.sizes + info.sizeCount);
  }

  /// Reads the input files, and takes the sizes from them and the options.
  void bind() {
    std::vector<int64_t> sizes(info.sizeCount, MeshAttnSizeOrTypical);
    std::span names(info.sizeNames, info.sizeCount);
    for (const auto &[name, value] : options.sizes) {
      auto found = std::find(names.begin(), names.end(), name);
      if (found == names.end())
        throw std::runtime_error(
            "the program has no size named " + name +
            (names.empty() ? "" : "; it has " + describeSizes(typicalSizes)));
      sizes[found - names.begin()] = value;
    }
    std::vector<const int64_t *> shapes(arguments.size());
    inputs.reserve(options.inputs.size());
    for (size_t i = 0; i < options.inputs.size(); ++i)
      shapes[i] =
          inputs.emplace_back(openInput(options.inputs[i], arguments[i]))
              .view.shape.data();
    artifact = make(meshattnArtifactBind, meshattnArtifactDestroy,
                    artifact.get(), shapes.data(), sizes.data());
    readSignature();
  }

  void printPlan() const {
    if (!isLeader())
      return;
    constexpr const char *kTargets[] = {"cpu", "sm_80", "sm_90"};
    std::cout << "target: " << kTargets[info.target]
              << "\nranks: " << info.rankCount;
    for (size_t i = 0; i < info.axisCount; ++i)
      std::cout << (i == 0 ? ", as " : " x ") << info.axisNames[i] << "="
                << info.axisSizes[i];
    if (info.sizeCount > 0)
      std::cout << "\nsizes: " << describeSizes({info.sizes, info.sizeCount})
                << "; planned for " << describeSizes(typicalSizes);
    std::cout << "\nworkspace: " << info.workspaceBytes << " bytes a rank\n";
    auto print = [&](const char *role, const Tensor &tensor) {
      std::cout << role << tensor.name << ": " << tensor.description
                << ", in shards of "
                << describeShape({tensor.shardShape, tensor.dimensionCount});
      if (tensor.varies())
        std::cout << ", of any shape " << tensor.describePattern();
      if (tensor.alias >= 0)
        std::cout << ", left in " << arguments[tensor.alias].name;
      std::cout << "\n";
    };
    for (const Tensor &argument : arguments)
      print("argument ", argument);
    for (const Tensor &result : results)
      print("result ", result);
    std::string_view plan = info.plan;
    std::cout << plan << (plan.empty() || plan.ends_with('\n') ? "" : "\n");
  }

  void checkCommandLine() const {
    if (launch)
      checkServesMpi(*launch->launcher);
    checkCounts();
  }

  void run() {
    if (isLeader())
      checkOutputs();
    openSession();
    placeBuffers();

    // Results are those of the first run, as later ones may change its state.
    uint64_t traceFlag = options.trace ? MeshAttnRunTrace : 0;
    runOnce((options.poison ? MeshAttnRunPoison : 0) |
            (options.benchmark ? 0 : traceFlag));
    collectResults();
    if (options.benchmark)
      benchmark();
    if (options.trace) {
      if (options.benchmark)
        runOnce(traceFlag);
      const char *json = nullptr;
      check(meshattnProgramGetTrace(program.get(), &json));
      if (isLeader())
        files[traceFile] = {json};
    }
    if (!std::cout.flush())
      throw std::runtime_error("cannot write to standard output");
    writeFiles(files);
  }

private:
  bool isLeader() const { return !launch || launch->rank == 0; }

  void readSignature() {
    check(meshattnArtifactGetInfo(artifact.get(), &info));
    arguments = std::vector<Tensor>(info.arguments,
                                    info.arguments + info.argumentCount);
    results =
        std::vector<Tensor>(info.results, info.results + info.resultCount);
  }

  std::string describeSizes(std::span<const int64_t> sizes) const {
    std::string text;
    for (size_t i = 0; i < sizes.size(); ++i)
      text += (i == 0 ? "" : ", ") + std::string(info.sizeNames[i]) + "=" +
              std::to_string(sizes[i]);
    return text;
  }

  void checkCounts() const {
    auto refuse = [](const std::vector<Tensor> &tensors, const char *role,
                     size_t given, const char *advice) {
      std::ostringstream message;
      message << "the program has " << tensors.size() << " " << role
              << (tensors.size() == 1 ? "" : "s");
      for (const Tensor &tensor : tensors)
        message << (&tensor == tensors.data() ? " (" : ", ") << tensor.name
                << (&tensor == &tensors.back() ? ")" : "");
      message << ", but " << given << (given == 1 ? " file was" : " files were")
              << " given; " << advice;
      throw std::runtime_error(message.str());
    };
    size_t inputCount = options.inputs.size(),
           outputCount = options.outputs.size();
    if (inputCount > arguments.size() ||
        (inputCount < arguments.size() && !options.random))
      refuse(arguments, "argument", inputCount,
             "give one --input for each, or use --random");
    bool mayOmit = options.random || options.benchmark || options.trace;
    if (outputCount != results.size() && (outputCount > 0 || !mayOmit))
      refuse(results, "result", outputCount, "give one --output for each");
  }

  void checkOutputs() {
    std::map<std::filesystem::path, std::set<std::string>> claimed;
    auto claim = [&](const std::string &path, const std::string &name = "") {
      std::filesystem::path file = checkOutputPath(path);
      if (file == "/dev/null")
        return file;
      std::set<std::string> &names = claimed[file];
      if (!names.insert(name).second ||
          (names.size() > 1 && names.contains("")))
        throw std::runtime_error(path + (name.empty() ? "" : ":" + name) +
                                 " is given for two outputs");
      return file;
    };
    for (size_t i = 0; i < options.outputs.size(); ++i) {
      TensorPath path = withContext("cannot write " + options.outputs[i], [&] {
        return TensorPath(options.outputs[i], TensorPath::Output);
      });
      const Output &output =
          outputs.emplace_back(Output{claim(path.file, path.name), path.name});
      if (!path.isSafetensors())
        continue;
      // The file keeps its other tensors, so it must be one that can be read.
      withContext("cannot add to " + path.file, [&] {
        InputFile &old = oldSafetensors[output.file];
        if (std::filesystem::is_regular_file(output.file))
          old = InputFile(output.file, 0);
        updateSafetensors(old.bytes(), {{path.name, {results[i].encoding}}});
      });
    }
    if (options.trace)
      traceFile = claim(*options.trace);
    if (options.benchmarkJson)
      timesFile = claim(*options.benchmarkJson);
  }

  void openSession() {
    MeshAttnDeviceKind gpu =
        options.emulate ? MeshAttnDeviceEmulatedCuda : MeshAttnDeviceCuda;
    MeshAttnSessionOptions wanted{
        .size = sizeof wanted,
        .device = info.target == MeshAttnTargetCpu ? MeshAttnDeviceCpu : gpu,
        .communicator = options.communicator,
        .rankCount = info.rankCount,
        .threadCount = options.threads,
        .timeoutSeconds = options.timeout,
        .mpiJob = launch.has_value()};
    session = make(meshattnSessionCreate, meshattnSessionDestroy, &wanted);
    if (wanted.mpiJob)
      termination.emplace(session.get());

    // The leader's host holds every output.
    uint64_t rankBytes = info.workspaceBytes, outputBytes = 0;
    for (const Tensor &argument : arguments)
      addBytes(rankBytes, argument.shardBytes);
    for (const Tensor &result : results) {
      addBytes(rankBytes, result.alias < 0 ? result.shardBytes : 0);
      bool isWidened = result.encoding.isFloat() && result.encoding != kFloat32;
      addBytes(outputBytes,
               outputs.empty()
                   ? 0
                   : result.count * (result.elementBytes +
                                     (isWidened ? sizeof(float) : 0)));
    }
    check(meshattnSessionCheckMemory(session.get(), rankBytes, outputBytes));
    program = make(meshattnProgramCreate, meshattnProgramDestroy, session.get(),
                   artifact.get(), nullptr);
  }

  void placeBuffers() {
    auto create = [&](const Tensor &tensor) {
      return buffers
          .emplace_back(make(meshattnBufferCreate, meshattnBufferDestroy,
                             session.get(), tensor.handle))
          .get();
    };
    for (const Tensor &argument : arguments)
      argumentBuffers.push_back(create(argument));
    int64_t layout = info.layoutArgument;
    auto place = [&](size_t i) {
      MeshAttnBuffer *buffer = argumentBuffers[i];
      if (options.poison)
        check(meshattnBufferFill(buffer, 0xFF));
      if (i < inputs.size())
        withContext(inputs[i].context,
                    [&] { scatterFile(buffer, arguments[i], inputs[i].view); });
      else if (std::cmp_equal(i, layout))
        scatterIdentity(buffer, arguments[i]);
      else
        scatterRandom(buffer, arguments[i], randomBits(options.seed, i));
    };
    if (layout >= 0)
      place(layout);
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (std::cmp_equal(i, layout))
        continue;
      if (layout >= 0)
        check(meshattnBufferSetLayout(argumentBuffers[i],
                                      argumentBuffers[layout]));
      place(i);
    }
    inputs.clear();
    for (const Tensor &result : results)
      resultBuffers.push_back(result.alias < 0 ? create(result)
                                               : argumentBuffers[result.alias]);
  }

  void runOnce(uint64_t flags) {
    MeshAttnRunOptions runOptions{
        .size = sizeof runOptions, .flags = flags, .sizes = info.sizes};
    check(meshattnProgramRun(program.get(), argumentBuffers.data(),
                             argumentBuffers.size(), resultBuffers.data(),
                             resultBuffers.size(), &runOptions));
    check(meshattnSessionSynchronize(session.get()));
  }

  void collectResults() {
    std::map<std::filesystem::path, std::map<std::string, TensorView>> named;
    for (size_t i = 0; i < options.outputs.size(); ++i) {
      if (!isLeader()) {
        check(meshattnBufferGatherTo(resultBuffers[i], 0, nullptr, nullptr));
        continue;
      }
      Output &output = outputs[i];
      output.data.resize(results[i].count * results[i].elementBytes);
      check(meshattnBufferGatherTo(resultBuffers[i], 0, output.data.data(),
                                   nullptr));
      TensorView view{results[i].encoding, results[i].sizes, output.data};
      if (!output.name.empty()) {
        named[output.file].emplace(output.name, view);
        continue;
      }
      if (view.encoding.isFloat() && view.encoding != kFloat32)
        output.data = convert(output.data,
                              std::exchange(view.encoding, kFloat32), kFloat32);
      files[output.file] = {npyHeader(view), {output.data}};
    }
    for (const auto &[file, tensors] : named)
      files[file] = updateSafetensors(oldSafetensors[file].bytes(), tensors);
  }

  void benchmark() {
    // The run that gave the results was the first to warm up.
    for (int i = 1; i < options.warmup; ++i)
      runOnce(0);
    std::vector<double> seconds(options.repeat);
    std::ostringstream json;
    json.precision(17);
    json << "{\"seconds\": [";
    for (double &time : seconds) {
      runOnce(MeshAttnRunTime);
      check(meshattnProgramGetSeconds(program.get(), &time));
      json << (&time == seconds.data() ? "" : ", ") << time;
    }
    if (!isLeader())
      return;
    std::ranges::sort(seconds);
    double median =
        (seconds[(seconds.size() - 1) / 2] + seconds[seconds.size() / 2]) / 2;
    json << "], \"median_seconds\": " << median << ", \"flops\": ";
    // The compiler has counted operations only at the typical sizes.
    bool isCounted =
        std::ranges::equal(std::span(info.sizes, info.sizeCount), typicalSizes);
    if (isCounted)
      json << info.flops << "}\n";
    else
      json << "null}\n";
    if (options.benchmarkJson)
      files[timesFile] = {json.str()};

    MeshAttnSessionInfo place{.size = sizeof place};
    check(meshattnSessionGetInfo(session.get(), &place));
    std::cout.precision(3);
    std::cout << std::fixed << "median of " << options.repeat
              << (options.repeat == 1 ? " run: " : " runs: ") << 1e3 * median
              << " ms";
    if (isCounted)
      std::cout << ", " << (median > 0 ? 1e-9 * info.flops / median : 0)
                << " GFLOP/s";
    if (info.sizeCount > 0)
      std::cout << " at " << describeSizes({info.sizes, info.sizeCount});
    std::cout << "; ";
    if (info.rankCount > 1)
      std::cout << info.rankCount << " ranks (" << place.communicatorName
                << "), the first ";
    std::cout << "on " << place.deviceName << "\n";
    if (options.emulate && info.target != MeshAttnTargetCpu)
      std::cout << "these are the emulator's times, not hardware's\n";
  }

  const Options &options;
  Handle<MeshAttnArtifact> artifact;
  /// Set if this process is one of a job's.
  const std::optional<LaunchedProcess> launch =
      options.communicator == MeshAttnCommunicatorInProcess
          ? std::nullopt
          : LaunchedProcess::find();
  MeshAttnArtifactInfo info{.size = sizeof info};
  std::vector<int64_t> typicalSizes;
  std::vector<Tensor> arguments, results;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::filesystem::path traceFile, timesFile;
  std::map<std::filesystem::path, InputFile> oldSafetensors;
  std::map<std::filesystem::path, FileContents> files;

  Handle<MeshAttnSession> session{nullptr, nullptr};
  std::optional<CancelOnTermination> termination;
  Handle<MeshAttnProgram> program{nullptr, nullptr};
  std::vector<Handle<MeshAttnBuffer>> buffers;
  std::vector<MeshAttnBuffer *> argumentBuffers, resultBuffers;
};

} // namespace

void execute(const Options &options) {
  Runner runner(options);
  bool runs = !options.plan || !options.inputs.empty() ||
              !options.outputs.empty() || options.random || options.benchmark ||
              options.trace;
  if (runs)
    runner.checkCommandLine();
  runner.bind();
  if (options.plan)
    runner.printPlan();
  if (runs)
    runner.run();
}

} // namespace meshattn::run
