#include "Kernels/Cpu/Link.h"

#include "lld/Common/Driver.h"
#include "llvm/Object/ObjectFile.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileSystem.h"
#include "llvm/Support/FileUtilities.h"
#include "llvm/Support/MemoryBuffer.h"
#include "llvm/Support/SaveAndRestore.h"

#include <mutex>

LLD_HAS_DRIVER(elf)

using namespace llvm;

namespace meshattn::kernels::cpu {

// LLD resets and reparses LLVM's command-line options, which belong to the
// program that we are part of. The build sends this library's calls for either
// here, and only LLD's are dropped: the wheel's commands are in it too.
static thread_local bool isLinking = false;

decltype(cl::ResetAllOptionOccurrences) realReset asm("__real_" RESET_OPTIONS);
decltype(realReset) resetOptions asm("__wrap_" RESET_OPTIONS);
decltype(cl::ParseCommandLineOptions) realParse asm("__real_" PARSE_OPTIONS);
decltype(realParse) parseOptions asm("__wrap_" PARSE_OPTIONS);

void resetOptions() {
  if (!isLinking)
    realReset();
}

bool parseOptions(int argc, const char *const *argv, StringRef overview,
                  raw_ostream *errors, vfs::FileSystem *files,
                  const char *variable, bool doubleDash) {
  return isLinking ||
         realParse(argc, argv, overview, errors, files, variable, doubleDash);
}

/// LLVM calls its own runtime for what a processor lacks, which would only show
/// when the kernel is loaded.
static Error checkImports(StringRef bytes) {
  auto file = object::ObjectFile::createObjectFile({bytes, "kernel"});
  if (!file)
    return file.takeError();
  for (const object::SymbolRef &symbol : (*file)->symbols()) {
    StringRef name = cantFail(symbol.getName());
    if ((cantFail(symbol.getFlags()) & object::SymbolRef::SF_Undefined) &&
        !is_contained({"memcpy", "memset"}, name))
      return createStringError("it calls '" + name + "'");
  }
  return Error::success();
}

static Error runLinker(const char *input, const char *output) {
  // The linker keeps its state in globals.
  static std::mutex mutex;
  static bool usable = true;
  std::scoped_lock lock(mutex);
  if (!usable)
    return createStringError("the linker crashed earlier in this process");
  std::string log;
  raw_string_ostream stream(log);
  SaveAndRestore linking(isLinking, true);
  lld::Result result = lld::lldMain(
      {"ld.lld", "-shared", "--threads=1", "--strip-all", input, "-o", output},
      stream, stream, {{lld::Gnu, &lld::elf::link}});
  usable = result.canRunAgain;
  return result.retCode ? createStringError(StringRef(log).trim())
                        : Error::success();
}

Expected<std::string> linkSharedObject(StringRef object) {
  if (Error error = checkImports(object))
    return error;

  // The linker reads and writes only files.
  SmallString<128> input;
  if (std::error_code code =
          sys::fs::createTemporaryFile("meshattn", "o", input))
    return createStringError("no temporary file can be made (see TMPDIR): " +
                             code.message());
  FileRemover inputRemover(input);
  SmallString<128> output;
  if (std::error_code code =
          sys::fs::createTemporaryFile("meshattn", "so", output))
    return createFileError(output, code);
  FileRemover outputRemover(output);

  std::error_code code;
  raw_fd_ostream stream(input, code);
  if (!code) {
    stream << object;
    stream.close();
    code = stream.error();
    stream.clear_error();
  }
  if (code)
    return createFileError(input, code);
  if (Error error = runLinker(input.c_str(), output.c_str()))
    return error;
  auto image = MemoryBuffer::getFile(output);
  if (!image)
    return createFileError(output, image.getError());
  return (*image)->getBuffer().str();
}

} // namespace meshattn::kernels::cpu
