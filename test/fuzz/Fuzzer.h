//===- Fuzzer.h - What the fuzzers ask of a parser ------------------------===//
//
// A parser either refuses its input with a message, or gives a result whose
// properties the fuzzer checks. Anything else is a finding.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_TEST_FUZZ_FUZZER_H
#define MESHATTN_TEST_FUZZ_FUZZER_H

#include <cstdio>
#include <cstdlib>
#include <string>

namespace meshattn::fuzz {

inline void check(bool holds, const char *property) {
  if (holds)
    return;
  std::fprintf(stderr, "violated: %s\n", property);
  std::abort();
}

/// Prints the message if MESHATTN_FUZZ_EXPLAIN is set.
inline void noteRefusal(const std::string &message) {
  static const bool explains = std::getenv("MESHATTN_FUZZ_EXPLAIN");
  check(!message.empty(), "a refusal gives its cause");
  if (explains)
    std::fprintf(stderr, "refused: %s\n", message.c_str());
}

} // namespace meshattn::fuzz

#endif // MESHATTN_TEST_FUZZ_FUZZER_H
