#include "Files.h"

#include <algorithm>
#include <array>
#include <sys/mman.h>
#include <sys/stat.h>

namespace meshattn::run {
namespace {

/// Other programs would misread .npy bytes under such a name.
void refuseOtherFormat(const std::filesystem::path &path) {
  constexpr std::array kOthers = {
      ".bin",  ".ckpt",    ".csv",         ".gguf",  ".gz",   ".h5",
      ".hdf5", ".json",    ".mat",         ".mattn", ".mlir", ".npz",
      ".onnx", ".parquet", ".pickle",      ".pkl",   ".pt",   ".pt2",
      ".pth",  ".raw",     ".safetensors", ".tsv",   ".txt",  ".zip"};
  std::string extension = path.extension();
  extension.erase(std::min(extension.find(':'), extension.size()));
  std::string lower;
  for (unsigned char letter : extension)
    lower += static_cast<char>(std::tolower(letter));
  if (std::ranges::count(kOthers, lower))
    throw std::runtime_error(extension + " files are not supported; give "
                                         "FILE.npy or FILE.safetensors:NAME");
}

} // namespace

TensorPath::TensorPath(const std::string &text, Use use) : file(text) {
  const std::string extension = ".safetensors";
  size_t start = text.find(extension + ":");
  if (start != std::string::npos) {
    file = text.substr(0, start + extension.size());
    name = text.substr(file.size() + 1);
  }
  if (file.ends_with(extension) && name.empty())
    throw std::runtime_error("name the tensor, as in " + file + ":NAME");
  // An input that exists is known by its contents.
  std::error_code ignored;
  if (name.empty() &&
      (use == Output || !std::filesystem::exists(file, ignored)))
    refuseOtherFormat(file);
}

InputFile::InputFile(const std::string &path, uint64_t pipeLimit) {
  File file = openFile(path, "rb");
  struct stat status{};
  checkErrno(fstat(fileno(file.get()), &status) == 0);
  if (S_ISREG(status.st_mode) && status.st_size > 0) {
    size_t size = status.st_size;
    void *address =
        mmap(nullptr, size, PROT_READ, MAP_PRIVATE, fileno(file.get()), 0);
    checkErrno(address != MAP_FAILED);
    owner = std::shared_ptr<void>(
        address, [size](void *address) { munmap(address, size); });
    contents = {static_cast<const uint8_t *>(address), size};
    return;
  }
  constexpr size_t kChunk = 1 << 16;
  auto copy = std::make_shared<std::vector<uint8_t>>();
  while (!std::feof(file.get())) {
    size_t had = copy->size();
    if (had > pipeLimit)
      throw std::runtime_error(
          "it goes on for longer than the tensor could; give a regular file");
    copy->resize(had + kChunk);
    copy->resize(had + std::fread(copy->data() + had, 1, kChunk, file.get()));
    checkErrno(!std::ferror(file.get()));
  }
  contents = *copy;
  owner = std::move(copy);
}

} // namespace meshattn::run
