//===- Files.h - Naming and reading tensor files --------------------------===//
//
// Failures are std::runtime_error.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_TOOLS_MESHATTN_RUN_FILES_H
#define MESHATTN_TOOLS_MESHATTN_RUN_FILES_H

#include "TensorFormats.h"

#include <memory>

namespace meshattn::run {

/// "FILE", or "FILE.safetensors:NAME".
struct TensorPath {
  enum Use : uint8_t { Input, Output };
  TensorPath(const std::string &text, Use use);
  bool isSafetensors() const { return !name.empty(); }

  std::string file, name;
};

/// A file's bytes: mapped, so that only what is used is read, or from a pipe
/// copied, up to `pipeLimit`.
class InputFile {
public:
  InputFile() = default;
  InputFile(const std::string &path, uint64_t pipeLimit);
  Bytes bytes() const { return contents; }

private:
  std::shared_ptr<void> owner;
  Bytes contents;
};

} // namespace meshattn::run

#endif // MESHATTN_TOOLS_MESHATTN_RUN_FILES_H
