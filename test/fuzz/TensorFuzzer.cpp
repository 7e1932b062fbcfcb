// An input is a .npy file, or a safetensors file with a tensor named "x".

#include "Fuzzer.h"
#include "TensorFormats.h"

#include <algorithm>
#include <optional>
#include <stdexcept>

using namespace meshattn::fuzz;
using namespace meshattn::run;

/// Any other exception, such as one of the JSON library's, is a finding.
template <typename Step>
static auto attempt(const Step &step) -> std::optional<decltype(step())> {
  try {
    return step();
  } catch (const std::runtime_error &error) {
    std::string message = error.what();
    check(message.find('\n') == std::string::npos, "a message is one line");
    noteRefusal(message);
    return std::nullopt;
  }
}

static std::vector<uint8_t> join(const meshattn::FileContents &contents) {
  std::vector<uint8_t> file(contents.header.begin(), contents.header.end());
  for (Bytes piece : contents.pieces)
    file.insert(file.end(), piece.begin(), piece.end());
  return file;
}

static bool areEqual(const TensorView &left, const TensorView &right) {
  return left.encoding == right.encoding && left.shape == right.shape &&
         std::ranges::equal(left.data, right.data);
}

static void checkConversion(const TensorView &tensor, Encoding to) {
  std::vector<uint8_t> data;
  try {
    data = convert(tensor.data, tensor.encoding, to);
  } catch (const std::runtime_error &) {
    check(!tensor.encoding.isFloat() || !to.isFloat(), "floats convert");
    return;
  }
  Encoding wider = to.isFloat() ? kFloat32 : Encoding{Encoding::Signed, 8};
  check(convert(convert(data, to, wider), wider, to) == data,
        "widening loses nothing");

  TensorView written{to, tensor.shape, data};
  check(areEqual(written,
                 parseSafetensors(join(updateSafetensors({}, {{"y", written}})),
                                  "y")),
        "a safetensors file reads back");
  if (to != kBFloat16)
    check(areEqual(written, parseNpy(join({npyHeader(written), {data}}))),
          "a .npy file reads back");
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
  Bytes file(data, size);
  bool isNpy = size <= 8 || file[8] != '{';
  std::optional<TensorView> tensor = attempt(
      [&] { return isNpy ? parseNpy(file) : parseSafetensors(file, "x"); });
  if (!tensor)
    return 0;

  uint64_t bytes = tensor->encoding.bytes;
  for (int64_t items : tensor->shape)
    bytes *= items;
  check(bytes == tensor->data.size(), "the data fills the shape");
  for (Encoding to :
       {kFloat32, kBFloat16, Encoding{Encoding::Float, 2},
        Encoding{Encoding::Bool, 1}, Encoding{Encoding::Signed, 1},
        Encoding{Encoding::Signed, 4}, Encoding{Encoding::Signed, 8}})
    checkConversion(*tensor, to);
  if (!isNpy)
    check(areEqual(*tensor,
                   parseSafetensors(
                       join(updateSafetensors(file, {{"y", *tensor}})), "x")),
          "an update keeps the other tensors");
  return 0;
}
