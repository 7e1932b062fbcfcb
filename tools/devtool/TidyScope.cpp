//===- TidyScope.cpp - Keeps clang-tidy's checks to our own code ----------===//
//
// A Clang plugin. Without it, the first check to ask for a node's parent maps
// all of MLIR's headers, which takes far longer than the checks do.
//
//===----------------------------------------------------------------------===//

#include "clang/AST/ASTConsumer.h"
#include "clang/AST/ASTContext.h"
#include "clang/Basic/SourceManager.h"
#include "clang/Frontend/FrontendAction.h"
#include "clang/Frontend/FrontendPluginRegistry.h"

using namespace clang;

namespace {

struct Narrower : ASTConsumer {
  void HandleTranslationUnit(ASTContext &context) override {
    std::vector<Decl *> ours;
    // The precompiled header holds only upstream's declarations.
    for (Decl *declaration : context.getTranslationUnitDecl()->noload_decls())
      if (SourceLocation place = declaration->getLocation();
          place.isValid() &&
          !context.getSourceManager().isInSystemHeader(place))
        ours.push_back(declaration);
    context.setTraversalScope(ours);
  }
};

struct NarrowAction : PluginASTAction {
  std::unique_ptr<ASTConsumer> CreateASTConsumer(CompilerInstance &,
                                                 StringRef) override {
    return std::make_unique<Narrower>();
  }
  bool ParseArgs(const CompilerInstance &,
                 const std::vector<std::string> &) override {
    return true;
  }
  ActionType getActionType() override { return AddBeforeMainAction; }
};

const FrontendPluginRegistry::Add<NarrowAction>
    registration("meshattn-tidy-scope", "leave out system headers");

} // namespace
