// PTX in the form that the interpreter runs. Text is decoded once: each
// instruction becomes a closure over its operands, and every operand, be it a
// register, a constant or a special register, becomes a row of the warp's
// register file with one value per lane.

#ifndef MESHATTN_RUNTIME_EMULATOR_PTX_PROGRAM_H
#define MESHATTN_RUNTIME_EMULATOR_PTX_PROGRAM_H

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace meshattn::emulator {

inline constexpr unsigned kLanes = 32;
using LaneMask = uint32_t;
inline constexpr LaneMask kAllLanes = ~LaneMask{0};
inline constexpr uint32_t kRegistersPerMultiprocessor = 65536;
using Dim3 = std::array<uint32_t, 3>;

inline uint64_t volume(const Dim3 &size) {
  return uint64_t{size[0]} * size[1] * size[2];
}

/// A row of 32-bit values, or of 64-bit ones if `wide`. Narrower values sit in
/// the low bits, and a predicate is 0 or 1.
struct Reg {
  uint32_t offset = 0; // Bytes into the register file.
  bool wide = false;
};

struct Warp;
/// Runs an instruction for a non-empty set of lanes.
using Action = std::function<void(Warp &, LaneMask)>;

struct Instruction {
  Action action;
  std::optional<Reg> guard;
  bool guardNegated = false;
  /// If set, the mask of lanes that have to arrive before the action runs.
  std::optional<Reg> members;
};

struct SourceLine {
  unsigned number;
  std::string opcode;
};

struct ThreadPosition {
  Dim3 thread, blockSize, block, gridSize;
  uint32_t rank, clusterBlocks;
  uint32_t linear; // Of the thread in its block.
  uint32_t dynamicSharedBytes;
};

struct Kernel {
  struct Parameter {
    uint32_t offset, size;
  };
  struct Constant {
    Reg reg;
    uint64_t value;
  };
  struct Special {
    Reg reg;
    std::function<uint32_t(const ThreadPosition &)> value;
  };

  std::string name;
  std::vector<Instruction> code;
  std::vector<SourceLine> lines; // Parallel to `code`.
  std::vector<Parameter> parameters;
  std::vector<Constant> constants;
  std::vector<Special> specials;
  uint32_t parameterBytes = 0;
  uint32_t registerBytes = 0;
  uint32_t localBytes = 0;
  uint32_t staticSharedBytes = 0; // Dynamic shared memory follows.
  std::optional<Dim3> maxThreads, requiredThreads;
  uint32_t clusterBlocks = 1; // They are neighbours along x.
  std::optional<uint32_t> maxRegisters, minBlocks;
  /// A thread's registers before any `setmaxnreg`; zero if there is none.
  uint32_t registersAtEntry = 0;
  unsigned target = 0;           // 90 for sm_90.
  bool isTargetSpecific = false; // As sm_90a is.
  bool usesWgmma = false;
};

/// Puts the initial value of a module's variable in device memory.
using PlaceVariable = std::function<uint64_t(std::span<const std::byte>)>;

/// Decodes the kernels of a module for compute capability `arch`, such as 80.
std::vector<Kernel> parseModule(std::string_view text, unsigned arch,
                                const PlaceVariable &placeVariable);

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_PTX_PROGRAM_H
