// From an object file to a shared object, in process.

#include "Target/Cpu/Cpu.h"
#include "lld/Common/Driver.h"
#include "llvm/ADT/ScopeExit.h"
#include "llvm/Object/ObjectFile.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/FileOutputBuffer.h"
#include "llvm/Support/SaveAndRestore.h"

#include <mutex>
#include <sys/mman.h>
#include <unistd.h>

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

// LLD would map a file on disk for its output, and a full disk would then be a
// SIGBUS. So that call comes here too.
static thread_local std::string linked;

namespace {
class StringOutput : public FileOutputBuffer {
public:
  explicit StringOutput(size_t size) : FileOutputBuffer(""), bytes(size) {}
  uint8_t *getBufferStart() const override { return bytes.data(); }
  uint8_t *getBufferEnd() const override { return bytes.data() + bytes.size(); }
  size_t getBufferSize() const override { return bytes.size(); }
  Error commit() override {
    linked.assign(bytes.begin(), bytes.end());
    return Error::success();
  }

private:
  mutable std::vector<uint8_t> bytes;
};
} // namespace

decltype(FileOutputBuffer::create) createOutput asm("__wrap_" CREATE_OUTPUT);

Expected<std::unique_ptr<FileOutputBuffer>> createOutput(StringRef, size_t size,
                                                         unsigned) {
  return std::make_unique<StringOutput>(size);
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

Expected<std::string> linkSharedObject(StringRef object) {
  if (Error error = checkImports(object))
    return error;

  // The linker reads only files.
  int file = memfd_create("meshattn-object", MFD_CLOEXEC);
  scope_exit closeFile([&] { close(file); });
  if (file < 0 ||
      write(file, object.data(), object.size()) != std::ssize(object))
    return createStringError("it cannot be put in a memory file: " +
                             errnoAsErrorCode().message());
  std::string input = "/proc/self/fd/" + std::to_string(file);

  // The linker keeps its state in globals.
  static std::mutex mutex;
  static bool usable = true;
  std::scoped_lock lock(mutex);
  if (!usable)
    return createStringError("the linker crashed earlier in this process");
  std::string log;
  raw_string_ostream stream(log);
  SaveAndRestore linking(isLinking, true);
  lld::Result result =
      lld::lldMain({"ld.lld", "-shared", "--threads=1", "--strip-all",
                    input.c_str(), "-o", "/dev/null"},
                   stream, stream, {{lld::Gnu, &lld::elf::link}});
  usable = result.canRunAgain;
  if (result.retCode)
    return createStringError(StringRef(log).trim());
  return std::move(linked);
}

} // namespace meshattn::kernels::cpu
