//===- Files.h - Reading files, and writing all or none -------------------===//
//
// Outputs are written beside their targets and renamed only when every one is
// complete. Failures are std::runtime_error.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_TOOLS_MESHATTN_RUN_FILES_H
#define MESHATTN_TOOLS_MESHATTN_RUN_FILES_H

#include "TensorFormats.h"

#include <filesystem>
#include <memory>
#include <stdexcept>

namespace meshattn::run {

/// Runs `body`, and puts `context` before the message of its failure.
template <typename Body>
auto withContext(const std::string &context, const Body &body) {
  try {
    return body();
  } catch (const std::runtime_error &error) {
    throw std::runtime_error(context + ": " + error.what());
  }
}

/// "FILE", or "FILE.safetensors:NAME".
struct TensorPath {
  explicit TensorPath(const std::string &text);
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

/// Fails if `path` could not be written. Returns the file that it leads to.
std::filesystem::path checkOutputPath(const std::string &path);

/// The keys come from checkOutputPath.
void writeFiles(const std::map<std::filesystem::path, FileContents> &files);

} // namespace meshattn::run

#endif // MESHATTN_TOOLS_MESHATTN_RUN_FILES_H
