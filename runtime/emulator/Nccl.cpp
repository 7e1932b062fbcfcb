// NCCL's entry points: groups, and making and ending communicators.

#include "comm/Launchers.h"
#include "emulator/Collective.h"

#include <algorithm>
#include <cstring>
#include <set>

using namespace meshattn::cuda;
using namespace meshattn::emulator;

#define MESHATTN_EXPORT(result, name, parameters)                              \
  extern "C" [[gnu::visibility("default")]] result name parameters;
MESHATTN_NCCL_FUNCTIONS(MESHATTN_EXPORT)
MESHATTN_NCCL_OPTIONAL_FUNCTIONS(MESHATTN_EXPORT)
#undef MESHATTN_EXPORT

namespace {

/// What a unique id holds.
struct Id {
  /// Tells the process that made it from all others, and `number` is its count.
  uint64_t maker, number;
  uint64_t token() const { return maker + number; }
};

/// One rank's part in making communicators. Initialising is a split in which
/// all ranks have one colour.
struct Request {
  /// The unique id's number and no team, or the split's number and its parent.
  using Occasion = std::pair<uint64_t, std::shared_ptr<Team>>;
  Occasion occasion;
  int size, rank, color, key;
  Device *device;
  ncclComm_t *result;
  Config config;
  /// For an initialisation.
  Id id{};
};

/// The ranks that have come to make communicators together.
struct Formation {
  std::map<int, Request> requests;
  std::map<int, std::shared_ptr<Communicator>> made;
  std::optional<NcclFailure> failure;
  bool done = false;
};

struct Group {
  unsigned depth = 0;
  std::vector<Call> calls;
  std::vector<Request> requests;
  std::optional<NcclFailure> failure;
};

struct Library {
  Handles<Communicator> communicators{"communicator"};
  std::map<Request::Occasion, std::shared_ptr<Formation>> formations;
  std::set<uint64_t> unusedIds;
  uint64_t nextId = 1;
  uint64_t process =
      uint64_t{std::random_device()()} << 32 | std::random_device()();
  std::string lastError;
};

Library &library() {
  static auto *state = new Library; // Lives as long as the machine.
  return *state;
}

/// Null outside a group. A plain pointer is safe to use while a thread exits.
thread_local Group *openGroup = nullptr;

template <typename Body>
ncclResult_t enter(const char *name, Body body) {
  Machine &machine = Machine::get();
  std::scoped_lock lock(machine.mutex);
  auto report = [](ncclResult_t status, const char *text) {
    library().lastError = text;
    if (openGroup && !openGroup->failure)
      openGroup->failure.emplace(status, text);
    return status;
  };
  try {
    if (name)
      ++machine.counts.nccl[name];
    body(machine);
    return ncclSuccess;
  } catch (const NcclFailure &failure) {
    return report(failure.status, failure.what());
  } catch (const Failure &failure) {
    return report(failure.status == CUDA_ERROR_INVALID_HANDLE
                      ? ncclInvalidArgument
                      : ncclUnhandledCudaError,
                  failure.what());
  } catch (const std::exception &error) {
    return report(ncclSystemError, error.what());
  }
}

void requirePointer(const void *pointer) {
  if (!pointer)
    fail(ncclInvalidArgument, "a pointer argument is null");
}

Config readConfig(const ncclConfig_t *given, const Config &inherited) {
  if (!given)
    return inherited;
  Config config{.blocking = given->blocking != 0};
  if (given->maxCTAs == ncclConfig_t::kUnset)
    return config;
  if (given->maxCTAs <= 0)
    fail(ncclInvalidArgument, "maxCTAs is ", given->maxCTAs);
  config.blocks = std::min(config.blocks, given->maxCTAs);
  return config;
}

void makeCommunicators(Formation &formation) {
  std::map<int, std::map<std::pair<int, int>, Device *>> byColor;
  for (const auto &[rank, request] : formation.requests)
    if (request.color >= 0)
      byColor[request.color][{request.key, rank}] = request.device;
  for (const auto &[color, ordered] : byColor) {
    auto team = std::make_shared<Team>();
    for (const auto &[place, device] : ordered) {
      auto communicator = std::make_shared<Communicator>(
          Communicator{*device, team, team->size(),
                       formation.requests.at(place.second).config});
      team->ranks.push_back(communicator);
      formation.made[place.second] = communicator;
    }
  }
}

std::shared_ptr<Formation> submit(const Request &request) {
  std::shared_ptr<Formation> &slot = library().formations[request.occasion];
  if (!slot)
    slot = std::make_shared<Formation>();
  std::shared_ptr<Formation> formation = slot;
  for (const auto &[rank, other] : formation->requests) {
    if (other.size != request.size || rank == request.rank)
      formation->failure.emplace(ncclInvalidArgument,
                                 concat("rank ", request.rank, " of ",
                                        request.size, " conflicts with rank ",
                                        rank, " of ", other.size));
    else if (other.device == request.device)
      formation->failure.emplace(ncclInvalidUsage,
                                 concat("ranks ", rank, " and ", request.rank,
                                        " are both on device ",
                                        request.device->ordinal));
  }
  formation->requests.emplace(request.rank, request);
  if (std::ssize(formation->requests) == request.size) {
    makeCommunicators(*formation);
    formation->done = true;
    library().formations.erase(request.occasion);
    if (!request.occasion.second)
      library().unusedIds.erase(request.occasion.first);
  }
  return formation;
}

/// Makes this process's end of a communicator whose ranks each have a process.
void formAcrossProcesses(Machine &machine, const Request &request) {
  machine.spansProcesses = true;
  const std::shared_ptr<Team> &parent = request.occasion.second;
  auto team = std::make_shared<Team>();
  team->mailroom =
      parent ? parent->mailroom
             : std::make_shared<Mailroom>(request.id.token(), request.rank);
  team->name =
      parent ? concat(parent->name, ".", request.occasion.first) : "team";
  auto addressOf = [&](int rank) {
    return parent ? parent->addresses[rank] : rank;
  };
  for (int rank = 0; rank < request.size; ++rank)
    team->mailroom->put(addressOf(rank), team->name,
                        concat(request.size, " ", request.color, " ",
                               request.key, " ", request.device->ordinal));

  std::set<std::pair<int, int>> places;
  std::set<int> ordinals;
  for (int rank = 0; rank < request.size; ++rank) {
    std::optional<std::string> letter;
    bool gone = false;
    machine.waitForOtherThreads([&] {
      gone = parent && team->mailroom->hasGone(addressOf(rank));
      letter = team->mailroom->take(addressOf(rank), team->name);
      return letter || gone;
    });
    if (!letter)
      fail(ncclRemoteError, "rank ", rank,
           " did not come to make a communicator");
    int size = 0, color = 0, key = 0, ordinal = 0;
    std::istringstream(*letter) >> size >> color >> key >> ordinal;
    if (size != request.size)
      fail(ncclInvalidArgument, "rank ", request.rank, " of ", request.size,
           " conflicts with rank ", rank, " of ", size);
    if (!ordinals.insert(ordinal).second)
      fail(ncclInvalidUsage, "rank ", rank, " and another are both on device ",
           ordinal);
    if (color == request.color)
      places.emplace(key, rank);
  }

  *request.result = nullptr;
  if (request.color < 0)
    return;
  auto communicator = std::make_shared<Communicator>(
      Communicator{*request.device, team, 0, request.config});
  for (auto [key, rank] : places) {
    if (rank == request.rank)
      communicator->rank = team->size();
    team->addresses.push_back(addressOf(rank));
    team->ranks.emplace_back(rank == request.rank ? communicator : nullptr);
  }
  *request.result = library().communicators.add<ncclComm_t>(communicator);
}

bool isAcrossProcesses(const Request &request) {
  if (request.occasion.second)
    return request.occasion.second->mailroom != nullptr;
  // The id's maker cannot tell from the call, but a launcher's process has no
  // other ranks.
  auto launch = meshattn::LaunchedProcess::find();
  return request.id.maker != library().process ||
         (launch && launch->launcher->mpi != meshattn::Launcher::None);
}

void form(Machine &machine, const std::vector<Request> &requests) {
  if (requests.size() == 1 && isAcrossProcesses(requests.front()))
    return formAcrossProcesses(machine, requests.front());
  std::vector<std::shared_ptr<Formation>> formations;
  formations.reserve(requests.size());
  for (const Request &request : requests)
    formations.push_back(submit(request));
  machine.wake();
  for (size_t i = 0; i < requests.size(); ++i) {
    Formation &formation = *formations[i];
    if (!machine.waitForOtherThreads(
            [&] { return formation.done || formation.failure; })) {
      formation.failure.emplace(
          ncclInvalidUsage,
          concat("NCCL deadlock: only ", formation.requests.size(), " of ",
                 requests[i].size,
                 " ranks came to make a communicator. A thread that drives "
                 "several "
                 "devices must put their calls in one group"));
      machine.wake();
    }
    if (formation.failure)
      throw NcclFailure(*formation.failure);
  }
  for (size_t i = 0; i < requests.size(); ++i) {
    std::shared_ptr<Communicator> made = formations[i]->made[requests[i].rank];
    if (made && !made->config.blocking && requests.size() > 1)
      made->groupedBy = threadNumber();
    *requests[i].result =
        made ? library().communicators.add<ncclComm_t>(made) : nullptr;
  }
}

void addRequest(Machine &machine, const Request &request) {
  requirePointer(static_cast<const void *>(request.result));
  if (openGroup)
    openGroup->requests.push_back(request);
  else
    form(machine, {request});
}

ncclResult_t addCall(Call::Kind kind, const void *source, void *target,
                     size_t count, ncclDataType_t type, ncclComm_t comm,
                     CUstream stream, ncclRedOp_t op = ncclSum, int peer = 0) {
  Call call{kind,
            reinterpret_cast<uintptr_t>(source),
            reinterpret_cast<uintptr_t>(target),
            count,
            type,
            op,
            peer};
  return enter(call.name(), [&](Machine &) {
    call.communicator = library().communicators.at(comm);
    call.stream = stream;
    call.validate();
    if (openGroup)
      openGroup->calls.push_back(call);
    else
      issueGroup({&call, 1});
  });
}

/// Its work ends at once, but the call returns only when no graph has any.
void close(Machine &machine, ncclComm_t comm) {
  std::shared_ptr<Communicator> communicator =
      library().communicators.remove(comm);
  communicator->closed = true;
  machine.wake();
  if (!machine.waitForOtherThreads(
          [&] { return communicator->graphToken.use_count() == 1; }))
    fail(ncclInvalidUsage, "NCCL deadlock: ending a communicator waits until "
                           "every graph that captured it is destroyed");
}

} // namespace

const char *ncclGetErrorString(ncclResult_t result) {
#define MESHATTN_NAME(name, value) #name,
  static constexpr const char *kNames[] = {
      MESHATTN_NCCL_RESULTS(MESHATTN_NAME)};
#undef MESHATTN_NAME
  return result < std::size(kNames) ? kNames[result] : "unknown result code";
}

const char *ncclGetLastError(ncclComm_t) {
  thread_local std::string text;
  std::scoped_lock lock(Machine::get().mutex);
  text = library().lastError;
  return text.c_str();
}

ncclResult_t ncclGetVersion(int *version) {
  return enter(nullptr, [&](Machine &machine) {
    requirePointer(version);
    *version = static_cast<int>(machine.settings().ncclVersion);
  });
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  return enter(__func__, [&](Machine &) {
    requirePointer(id);
    Id made{library().process, library().nextId++};
    library().unusedIds.insert(made.number);
    *id = {};
    std::memcpy(id->internal, &made, sizeof made);
  });
}

// A non-blocking communicator may finish any call at once, and here all do.
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int ranks,
                                    ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  return enter("ncclCommInitRank", [&](Machine &machine) {
    Id given{};
    std::memcpy(&given, id.internal, sizeof given);
    if (given.maker == library().process
            ? !library().unusedIds.contains(given.number)
            : given.number == 0)
      fail(ncclInvalidArgument,
           "the unique id is used up, or is not from ncclGetUniqueId");
    if (rank < 0 || rank >= ranks)
      fail(ncclInvalidArgument, "there is no rank ", rank, " of ", ranks);
    addRequest(machine, {{given.number, nullptr},
                         ranks,
                         rank,
                         0,
                         0,
                         &machine.currentDevice(),
                         comm,
                         readConfig(config, {}),
                         given});
  });
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int ranks, ncclUniqueId id,
                              int rank) {
  return ncclCommInitRankConfig(comm, ranks, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key,
                           ncclComm_t *part, ncclConfig_t *config) {
  return enter(__func__, [&](Machine &machine) {
    Communicator &parent = *library().communicators.at(comm);
    addRequest(machine, {{parent.splits++, parent.team},
                         parent.team->size(),
                         parent.rank,
                         color,
                         key,
                         &parent.device,
                         part,
                         readConfig(config, parent.config)});
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return enter(__func__, [&](Machine &machine) {
    if (!comm)
      return;
    WorkRef last = library().communicators.at(comm)->lastWork;
    if (last && !last->finished)
      machine.synchronize(last);
    close(machine, comm);
  });
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int) {
  return enter(__func__, [&](Machine &machine) {
    library().communicators.at(comm)->closed = true;
    machine.wake();
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return enter(__func__, [&](Machine &machine) {
    if (comm)
      close(machine, comm);
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
  // Not counted: how often it is polled depends on timing.
  return enter(nullptr, [&](Machine &) {
    requirePointer(error);
    const std::optional<NcclFailure> &failure =
        library().communicators.at(comm)->failure;
    *error = failure ? failure->status : ncclSuccess;
    if (failure)
      library().lastError = failure->what();
  });
}

ncclResult_t ncclGroupStart() {
  return enter(__func__, [](Machine &) {
    if (!openGroup)
      openGroup = new Group;
    ++openGroup->depth;
  });
}

ncclResult_t ncclGroupEnd() {
  return enter(__func__, [](Machine &machine) {
    if (!openGroup)
      fail(ncclInvalidUsage, "ncclGroupEnd has no ncclGroupStart");
    if (--openGroup->depth)
      return;
    std::unique_ptr<Group> group(std::exchange(openGroup, nullptr));
    if (group->failure)
      throw NcclFailure(*group->failure);
    if (!group->calls.empty() && !group->requests.empty())
      fail(ncclInvalidUsage,
           "a group cannot both make a communicator and communicate");
    form(machine, group->requests);
    issueGroup(group->calls);
  });
}

ncclResult_t ncclAllGather(const void *source, void *target, size_t sourceCount,
                           ncclDataType_t type, ncclComm_t comm,
                           CUstream stream) {
  return addCall(Call::AllGather, source, target, sourceCount, type, comm,
                 stream);
}

ncclResult_t ncclAllReduce(const void *source, void *target, size_t count,
                           ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                           CUstream stream) {
  return addCall(Call::AllReduce, source, target, count, type, comm, stream,
                 op);
}

ncclResult_t ncclReduceScatter(const void *source, void *target,
                               size_t targetCount, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm,
                               CUstream stream) {
  return addCall(Call::ReduceScatter, source, target, targetCount, type, comm,
                 stream, op);
}

ncclResult_t ncclAlltoAll(const void *source, void *target, size_t pieceCount,
                          ncclDataType_t type, ncclComm_t comm,
                          CUstream stream) {
  return addCall(Call::AllToAll, source, target, pieceCount, type, comm,
                 stream);
}

ncclResult_t ncclSend(const void *source, size_t count, ncclDataType_t type,
                      int peer, ncclComm_t comm, CUstream stream) {
  return addCall(Call::Send, source, nullptr, count, type, comm, stream,
                 ncclSum, peer);
}

ncclResult_t ncclRecv(void *target, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, CUstream stream) {
  return addCall(Call::Receive, nullptr, target, count, type, comm, stream,
                 ncclSum, peer);
}
