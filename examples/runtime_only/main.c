//===- main.c - Runs an artifact with the runtime alone -------------------===//
//
//   meshattn-compile model.mlir --target=cpu -o model.mattn
//   runtime-only model.mattn
//
// Queries of zero weigh all visible keys alike. With value i at token i, causal
// attention then gives the mean of 0 to i, which is i / 2.
//
//===----------------------------------------------------------------------===//

#include "meshattn-c/Runtime.h"

#include <stdio.h>
#include <stdlib.h>

enum { kTokens = 64, kDim = 16, kInputs = 3 };
typedef float Tensor[kTokens][kDim];

static void check(MeshAttnStatus *status) {
  if (!status)
    return;
  fprintf(stderr, "%s\n", meshattnStatusGetMessage(status));
  exit(1);
}

/// The runtime cannot see how large a host array is, so the caller checks.
static MeshAttnBuffer *createBuffer(MeshAttnSession *session,
                                    const MeshAttnTensor *tensor) {
  MeshAttnTensorInfo info = {.size = sizeof(info)};
  check(meshattnTensorGetInfo(tensor, &info));
  uint64_t bytes = info.elementBytes;
  for (size_t i = 0; i < info.dimensionCount; ++i)
    bytes *= info.shape[i];
  if (bytes != sizeof(Tensor)) {
    fprintf(stderr, "model.mlir has no tensor like %s\n", info.description);
    exit(1);
  }
  MeshAttnBuffer *buffer;
  check(meshattnBufferCreate(session, tensor, &buffer));
  return buffer;
}

int main(int argc, char **argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: runtime-only model.mattn\n");
    return 2;
  }
  MeshAttnArtifact *artifact;
  check(meshattnArtifactLoadFile(argv[1], &artifact));
  MeshAttnArtifactInfo info = {.size = sizeof(info)};
  check(meshattnArtifactGetInfo(artifact, &info));
  if (info.argumentCount != kInputs || info.resultCount != 1) {
    fprintf(stderr, "%s was not compiled from model.mlir\n", argv[1]);
    return 1;
  }

  MeshAttnSessionOptions options = {.size = sizeof(options),
                                    .rankCount = info.rankCount};
  MeshAttnSession *session;
  check(meshattnSessionCreate(&options, &session));
  MeshAttnProgram *program;
  check(meshattnProgramCreate(session, artifact, NULL, &program));

  static Tensor inputs[kInputs], output;
  for (int token = 0; token < kTokens; ++token)
    for (int d = 0; d < kDim; ++d)
      inputs[2][token][d] = (float)token;

  MeshAttnBuffer *arguments[kInputs];
  for (int i = 0; i < kInputs; ++i) {
    arguments[i] = createBuffer(session, info.arguments[i]);
    check(meshattnBufferScatter(arguments[i], inputs[i], NULL));
  }
  MeshAttnBuffer *result = createBuffer(session, info.results[0]);
  check(meshattnProgramRun(program, arguments, kInputs, &result, 1, NULL));
  check(meshattnBufferGather(result, output, NULL));

  int right = 0;
  for (int token = 0; token < kTokens; ++token)
    for (int d = 0; d < kDim; ++d) {
      double error = output[token][d] - (token / 2.0);
      right += -1e-5 < error && error < 1e-5;
    }
  printf("%d of %d results are right\n", right, kTokens * kDim);

  for (int i = 0; i < kInputs; ++i)
    meshattnBufferDestroy(arguments[i]);
  meshattnBufferDestroy(result);
  meshattnProgramDestroy(program);
  meshattnSessionDestroy(session);
  meshattnArtifactDestroy(artifact);
  return right == kTokens * kDim ? 0 : 1;
}
