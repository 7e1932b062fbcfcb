#include "meshattn/Compiler/Compiler.h"

#include "Compiler/Threads.h"
#include "meshattn/Compiler/Parse.h"
#include "meshattn/Compiler/Registration.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/SourceMgr.h"

using namespace mlir;

namespace meshattn {

static constexpr unsigned kUsesOfAContext = 128;

Compiler::Context Compiler::borrow() {
  {
    std::scoped_lock lock(mutex);
    if (!idle.empty()) {
      Context context = std::move(idle.back());
      idle.pop_back();
      return context;
    }
  }
  DialectRegistry registry;
  registerDialects(registry);
  auto context =
      std::make_unique<MLIRContext>(registry, MLIRContext::Threading::DISABLED);
  context->printOpOnDiagnostic(false);
  return {std::move(context)};
}

void Compiler::giveBack(Context context) {
  if (++context.uses == kUsesOfAContext)
    return;
  std::scoped_lock lock(mutex);
  idle.push_back(std::move(context));
}

static Message toMessage(const Diagnostic &diagnostic) {
  Message message{Message::Severity::Remark, "", diagnostic.str()};
  if (diagnostic.getSeverity() == DiagnosticSeverity::Error)
    message.severity = Message::Severity::Error;
  if (diagnostic.getSeverity() == DiagnosticSeverity::Warning)
    message.severity = Message::Severity::Warning;
  if (auto place = diagnostic.getLocation()->findInstanceOf<FileLineColLoc>())
    message.location =
        llvm::formatv("{0}:{1}:{2}", place.getFilename().getValue(),
                      place.getLine(), place.getColumn());
  return message;
}

static std::optional<Compiled> compileIn(MLIRContext *context, StringRef source,
                                         StringRef name,
                                         const CompileOptions &options,
                                         std::vector<Message> &messages) {
  // Later errors follow from the first.
  bool hasFailed = false;
  ScopedDiagnosticHandler handler(context, [&](Diagnostic &diagnostic) {
    Message message = toMessage(diagnostic);
    if (!hasFailed)
      messages.push_back(message);
    hasFailed |= message.severity == Message::Severity::Error;
  });
  // The copy ends with the zero byte that the lexer needs.
  llvm::SourceMgr sources;
  sources.AddNewSourceBuffer(llvm::MemoryBuffer::getMemBufferCopy(source, name),
                             SMLoc());
  auto module = parseProgram(sources, context);
  if (!module)
    return std::nullopt;
  return meshattn::compile(*module, options);
}

std::optional<Compiled>
Compiler::compile(StringRef source, StringRef name, CompileOptions options,
                  function_ref<void(const Message &)> report) {
  if (!options.cache)
    options.cache = &kernelCache;
  std::optional<Compiled> compiled;
  std::vector<Message> messages;
  bool hasRun = runOnThreads(1, [&] {
    Context context = borrow();
    compiled = compileIn(context.mlir.get(), source, name, options, messages);
    giveBack(std::move(context));
  });
  if (!hasRun)
    messages.push_back({Message::Severity::Error, "", kNoThread});
  if (report)
    llvm::for_each(messages, report);
  return compiled;
}

} // namespace meshattn
