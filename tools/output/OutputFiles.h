//===- OutputFiles.h - How the commands write files: all or none ----------===//
//
// Outputs are written beside their targets and renamed only when every one is
// complete. Failures are std::runtime_error.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_TOOLS_OUTPUT_OUTPUTFILES_H
#define MESHATTN_TOOLS_OUTPUT_OUTPUTFILES_H

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

namespace meshattn {

/// Runs `body`, and puts `context` before the message of its failure.
template <typename Body>
auto withContext(const std::string &context, const Body &body) {
  try {
    return body();
  } catch (const std::runtime_error &error) {
    throw std::runtime_error(context + ": " + error.what());
  }
}

/// Fails with the words for `errno`.
void checkErrno(bool succeeded);

using File = std::unique_ptr<FILE, int (*)(FILE *)>;
File openFile(const std::filesystem::path &path, const char *mode);

/// A file as its header and the pieces that follow it.
struct FileContents {
  std::string header;
  std::vector<std::span<const uint8_t>> pieces;
};

/// Fails if `path` could not be written. Returns the file that it leads to.
std::filesystem::path checkOutputPath(const std::string &path);

/// The keys come from checkOutputPath.
void writeFiles(const std::map<std::filesystem::path, FileContents> &files);

/// "-" is the standard output.
void writeFile(const std::string &path, std::string_view bytes);

} // namespace meshattn

#endif // MESHATTN_TOOLS_OUTPUT_OUTPUTFILES_H
