//===- Main.cpp - Compiles attention in memory, runs it and checks it -----===//

#include "meshattn-c/Runtime.h"
#include "meshattn/Compiler/Compiler.h"

#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

constexpr size_t kTokens = 100, kDim = 16;
constexpr const char *kProgram = R"(
spmd.mesh @mesh = <["cp"=4]>
#tokens = #spmd.sharding<@mesh, [{}, {"cp" zigzag}, {}, {}]>
!t = tensor<1x100x1x16xf32>
func.func @main(%q: !t {spmd.sharding = #tokens},
                %k: !t {spmd.sharding = #tokens},
                %v: !t {spmd.sharding = #tokens}) -> !t {
  %out, %lse = attn.attention %q, %k, %v {causal}
      : !t, !t, !t -> !t, tensor<1x1x100xf32>
  return %out : !t
})";

using Tensor = std::array<std::array<float, kDim>, kTokens>;

static void check(MeshAttnStatus *status) {
  if (!status)
    return;
  std::fprintf(stderr, "%s\n", meshattnStatusGetMessage(status));
  std::exit(1);
}

static Tensor wave(float frequency) {
  Tensor tensor;
  float step = 0;
  for (auto &token : tensor)
    for (float &element : token)
      element = std::sin(frequency * step++);
  return tensor;
}

static Tensor run(const std::string &bytes, const std::vector<Tensor> &inputs) {
  MeshAttnArtifact *artifact;
  check(meshattnArtifactLoad(bytes.data(), bytes.size(), &artifact));
  MeshAttnArtifactInfo info{.size = sizeof(info)};
  check(meshattnArtifactGetInfo(artifact, &info));

  MeshAttnSessionOptions options{.size = sizeof(options),
                                 .rankCount = info.rankCount};
  MeshAttnSession *session;
  check(meshattnSessionCreate(&options, &session));
  MeshAttnProgram *program;
  check(meshattnProgramCreate(session, artifact, nullptr, &program));

  std::vector<MeshAttnBuffer *> arguments(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    check(meshattnBufferCreate(session, info.arguments[i], &arguments[i]));
    check(meshattnBufferScatter(arguments[i], &inputs[i], nullptr));
  }
  MeshAttnBuffer *result;
  check(meshattnBufferCreate(session, info.results[0], &result));
  check(meshattnProgramRun(program, arguments.data(), arguments.size(), &result,
                           1, nullptr));
  Tensor output;
  check(meshattnBufferGather(result, &output, nullptr));

  for (MeshAttnBuffer *argument : arguments)
    meshattnBufferDestroy(argument);
  meshattnBufferDestroy(result);
  meshattnProgramDestroy(program);
  meshattnSessionDestroy(session);
  meshattnArtifactDestroy(artifact);
  return output;
}

/// One element of causal attention, from the definition.
static double expected(const Tensor &q, const Tensor &k, const Tensor &v,
                       size_t token, size_t column) {
  double sum = 0, weights = 0;
  for (size_t key = 0; key <= token; ++key) {
    double score = 0;
    for (size_t d = 0; d < kDim; ++d)
      score += q[token][d] * k[key][d];
    double weight = std::exp(score / std::sqrt(kDim));
    sum += weight * v[key][column];
    weights += weight;
  }
  return sum / weights;
}

int main() {
  meshattn::Compiler compiler;
  std::optional<meshattn::Compiled> compiled = compiler.compile(
      kProgram, "example.mlir", {}, [](const meshattn::Message &message) {
        std::fprintf(stderr, "%s: %s\n", message.location.c_str(),
                     message.text.c_str());
      });
  if (!compiled)
    return 1;

  Tensor q = wave(0.3F), k = wave(0.7F), v = wave(1.1F);
  Tensor output = run(compiled->output, {q, k, v});

  size_t right = 0;
  for (size_t token = 0; token < kTokens; ++token)
    for (size_t d = 0; d < kDim; ++d)
      right += std::abs(output[token][d] - expected(q, k, v, token, d)) < 2e-6;
  std::printf("%zu of %zu results are right\n", right, kTokens * kDim);
  return right == kTokens * kDim ? 0 : 1;
}
