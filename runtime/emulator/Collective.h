// NCCL's communicators, and the operations that their ranks meet in.
//
// The n-th collective that each rank calls on a communicator is one operation,
// and so are the n-th send from one rank to another and the n-th receive there.
// An operation moves no data until all its members have reached it on their
// streams: a send is never buffered. A communicator's ranks are all in this
// process, or each in its own.

#ifndef MESHATTN_RUNTIME_EMULATOR_COLLECTIVE_H
#define MESHATTN_RUNTIME_EMULATOR_COLLECTIVE_H

#include "cuda/NcclApi.h"
#include "emulator/Machine.h"
#include "emulator/Mailroom.h"

#include <string_view>

namespace meshattn::emulator {

struct NcclFailure : std::runtime_error {
  NcclFailure(cuda::ncclResult_t status, const std::string &message)
      : std::runtime_error(message), status(status) {}
  cuda::ncclResult_t status;
};

template <typename... Parts>
[[noreturn]] void fail(cuda::ncclResult_t status, const Parts &...parts) {
  throw NcclFailure(status, concat(parts...));
}

struct Team;
class Operation;

/// Unlike `std::thread::id`, never reused.
uint64_t threadNumber();

/// What a caller chose of `ncclConfig_t`.
struct Config {
  bool blocking = true;
  /// A kernel's blocks on a node with NVLink.
  int blocks = 32;
};

/// One rank's end of a communicator.
struct Communicator {
  Device &device;
  std::shared_ptr<Team> team;
  int rank = 0;
  Config config;
  /// If it is non-blocking and was made in a group with others, that thread.
  std::optional<uint64_t> groupedBy;
  /// Each node of a graph that calls it has a copy.
  std::shared_ptr<char> graphToken = std::make_shared<char>();
  uint64_t splits = 0;
  bool closed = false; // Destroyed, aborted or revoked.
  std::optional<NcclFailure> failure;
  WorkRef lastWork;
  /// How many calls it has captured, by kind and peer.
  std::map<std::pair<int, int>, uint64_t> captured;
};

/// What the ranks of a communicator share.
struct Team {
  /// Collectives, or the messages from one rank to another.
  struct Channel {
    std::vector<uint64_t> calls;                         // By member.
    std::map<uint64_t, std::shared_ptr<Operation>> open; // By sequence number.
  };
  std::vector<std::weak_ptr<Communicator>> ranks;
  Channel collectives;
  std::map<std::pair<int, int>, Channel> messages;

  /// If each rank has a process: how to reach them, their numbers there, and a
  /// name that they agree on. `ranks` then holds only this process's.
  std::shared_ptr<Mailroom> mailroom;
  std::vector<int> addresses;
  std::string name;

  int size() const { return static_cast<int>(ranks.size()); }
};

struct Call {
  enum Kind : uint8_t {
    AllGather,
    AllReduce,
    ReduceScatter,
    AllToAll,
    Send,
    Receive
  };
  Kind kind;
  uint64_t source, target, count;
  cuda::ncclDataType_t type;
  cuda::ncclRedOp_t reduction = cuda::ncclSum;
  int peer = 0;
  std::shared_ptr<Communicator> communicator;
  cuda::CUstream stream = nullptr;
  /// In a graph, which of its kind it is, from 1 up. The members must agree.
  uint64_t captureNumber = 0;

  const char *name() const;
  /// Checks all that one rank can tell by itself.
  void validate() const;
};

/// Queues the calls of one group, or keeps them for a graph.
void issueGroup(std::span<const Call> calls);

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_COLLECTIVE_H
