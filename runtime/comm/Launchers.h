//===- Launchers.h - What a launcher tells the processes that it starts ---===//
//
// All in the header: meshattn-run and the emulator read it too.
//
//===----------------------------------------------------------------------===//

#ifndef MESHATTN_RUNTIME_COMM_LAUNCHERS_H
#define MESHATTN_RUNTIME_COMM_LAUNCHERS_H

#include <charconv>
#include <cstdlib>
#include <optional>
#include <string_view>

namespace meshattn {

struct Launcher {
  /// The family of MPI libraries that most likely goes with it.
  enum Mpi { None, OpenMpi, Mpich };

  const char *name;
  Mpi mpi;
  /// Environment variables: one by which it is known, and those that have the
  /// process's rank and the number of processes.
  const char *mark, *rank, *size;
  /// If it serves no MPI: how else to start a process for each rank.
  const char *remedy = nullptr;
};

/// A process inherits the variables of every launcher above it, so those that
/// others start come first. The shell of sbatch or salloc has SLURM_PROCID and
/// SLURM_NTASKS, but only a step has SLURM_STEP_NUM_TASKS.
inline constexpr Launcher kLaunchers[] = {
    {"torchrun", Launcher::None, "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE",
     "start them with mpirun"},
    {"Open MPI's mpirun", Launcher::OpenMpi, "OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"MVAPICH's launcher", Launcher::Mpich, "MV2_COMM_WORLD_RANK",
     "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"},
    // Those of MPICH and Intel MPI, and srun --mpi=pmi2.
    {"a PMI launcher", Launcher::Mpich, "PMI_RANK", "PMI_RANK", "PMI_SIZE"},
    {"a PMI launcher", Launcher::Mpich, "PMI_PORT", "PMI_ID", "PMI_SIZE"},
    {"Cray's PALS", Launcher::Mpich, "PALS_RANKID", "PALS_RANKID", "PMI_SIZE"},
    {"srun", Launcher::OpenMpi, "SLURM_PMIX_MAPPING_SERV", "PMIX_RANK",
     "SLURM_STEP_NUM_TASKS"},
    {"a PMIx launcher", Launcher::OpenMpi, "PMIX_RANK", "PMIX_RANK",
     "PMI_SIZE"},
    {"srun", Launcher::None, "SLURM_STEP_NUM_TASKS", "SLURM_PROCID",
     "SLURM_STEP_NUM_TASKS", "use srun --mpi=pmix, srun --mpi=pmi2 or mpirun"}};

/// This process's place among several that a launcher started.
struct LaunchedProcess {
  /// Nothing for a process that no launcher started, or its only one.
  static std::optional<LaunchedProcess> find() {
    for (const Launcher &launcher : kLaunchers)
      if (std::optional<int> rank = readNumber(launcher.rank);
          rank && std::getenv(launcher.mark)) {
        std::optional<int> size = readNumber(launcher.size);
        if (size == 1)
          break;
        return LaunchedProcess{&launcher, *rank, size};
      }
    return std::nullopt;
  }

  const Launcher *launcher;
  int rank;
  /// Not every launcher says.
  std::optional<int> size;

private:
  static std::optional<int> readNumber(const char *variable) {
    const char *value = std::getenv(variable);
    std::string_view text = value ? value : "";
    int number = 0;
    if (std::from_chars(text.begin(), text.end(), number).ec != std::errc())
      return std::nullopt;
    return number;
  }
};

} // namespace meshattn

#endif // MESHATTN_RUNTIME_COMM_LAUNCHERS_H
