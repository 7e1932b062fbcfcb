#include "emulator/Collective.h"

#include "emulator/Graph.h"
#include "emulator/ptx/Numbers.h"

#include <algorithm>
#include <bit>
#include <cstring>

using namespace meshattn::cuda;

namespace meshattn::emulator {
namespace {

/// Calls `visit` with a value of the element type.
template <typename Visit>
auto withElement(ncclDataType_t type, Visit visit) {
  switch (type) {
  case ncclInt8:
    return visit(int8_t{});
  case ncclUint8:
    return visit(uint8_t{});
  case ncclInt32:
    return visit(int32_t{});
  case ncclInt64:
    return visit(int64_t{});
  case ncclFloat16:
    return visit(Half{});
  case ncclFloat32:
    return visit(0.0F);
  case ncclBfloat16:
    return visit(BFloat{});
  }
  fail(ncclInvalidArgument, "the emulator has no NCCL data type ", type);
}

template <typename T>
T combine(T a, T b, ncclRedOp_t reduction) {
  if constexpr (std::is_class_v<T>)
    return T::from(combine(a.value(), b.value(), reduction));
  else if constexpr (std::is_floating_point_v<T>)
    return reduction == ncclSum ? a + b : std::fmax(a, b);
  else
    return reduction == ncclSum ? static_cast<uint64_t>(a) + b : std::max(a, b);
}

/// `total = total op addend`. Like NCCL, it rounds to the type at each step.
void reduceInto(std::span<std::byte> total, const std::byte *addend,
                const Call &call) {
  withElement(call.type, [&]<typename T>(T a) {
    for (size_t at = 0; at < total.size(); at += sizeof(T)) {
      T b;
      std::memcpy(&a, &total[at], sizeof a);
      std::memcpy(&b, addend + at, sizeof b);
      a = combine(a, b, call.reduction);
      std::memcpy(&total[at], &a, sizeof a);
    }
  });
}

bool isMessage(const Call &call) {
  return call.kind == Call::Send || call.kind == Call::Receive;
}

uint64_t pieceBytes(const Call &call) {
  return call.count *
         withElement(call.type, [](auto element) { return sizeof element; });
}

std::span<std::byte> buffer(const Call &call, uint64_t address,
                            uint64_t pieces) {
  uint64_t size = pieces * pieceBytes(call);
  if (size == 0)
    return {};
  return {Machine::get().memory.resolve(address, size,
                                        call.communicator->device.ordinal),
          size};
}

std::span<std::byte> sourceOf(const Call &call) {
  bool isWhole =
      call.kind == Call::ReduceScatter || call.kind == Call::AllToAll;
  return buffer(call, call.source,
                isWhole ? call.communicator->team->size()
                        : call.kind != Call::Receive);
}

std::span<std::byte> targetOf(const Call &call) {
  bool isWhole = call.kind == Call::AllGather || call.kind == Call::AllToAll;
  return buffer(call, call.target,
                isWhole ? call.communicator->team->size()
                        : call.kind != Call::Send);
}

std::string format(const Call &call) {
  return concat(
      "rank ", call.communicator->rank, "'s ", call.name(), "(count ",
      call.count, ", type ", call.type,
      isMessage(call) ? concat(", peer ", call.peer)
      : call.kind == Call::AllReduce || call.kind == Call::ReduceScatter
          ? concat(", op ", call.reduction)
          : "",
      call.captureNumber ? concat(", captured call ", call.captureNumber) : "",
      ")");
}

/// What the members of an operation must agree on.
std::string signatureOf(const Call &call) {
  return concat(isMessage(call) ? "message" : call.name(), " ", call.count, " ",
                call.type, " ", call.reduction, " ", call.captureNumber);
}

} // namespace

uint64_t threadNumber() {
  static uint64_t next = 0;
  thread_local uint64_t number = ++next;
  return number;
}

/// The members are the team's ranks, or a sender and then its receiver.
class Operation : public Meeting {
public:
  Operation(const Team &team, const std::vector<int> &ranks)
      : ranks(ranks), calls(ranks.size()) {
    members.resize(ranks.size());
    for (int rank : ranks)
      communicators.push_back(team.ranks[rank]);
  }

  /// Returns the rule that the call breaks, if any.
  std::optional<std::string> join(size_t member, const Call &call,
                                  const WorkRef &work, uint64_t group) {
    members[member] = work;
    calls[member] = call;
    if (groupOfThread.try_emplace(threadNumber(), group).first->second != group)
      brokenRule = concat(
          format(call),
          " comes from a thread that made another rank's call; a thread "
          "that drives several devices must put their calls in one group");
    if (!first)
      first = call;
    else if (signatureOf(call) != signatureOf(*first))
      brokenRule = concat(format(call), " does not match ", format(*first));
    return brokenRule;
  }

  bool awaitsOthers() const override {
    return std::ranges::count(members, nullptr) > 0;
  }

  std::string describe() const override {
    auto missing = std::ranges::find(members, nullptr);
    if (missing != members.end())
      return concat(format(*first), " waits for a call that rank ",
                    ranks[missing - members.begin()], " has not made");
    return format(*first) + " waits for ranks that wait elsewhere";
  }

  bool isCancelled() override {
    std::optional<int> gone;
    for (size_t member = 0; member < ranks.size(); ++member) {
      std::shared_ptr<Communicator> communicator = communicators[member].lock();
      if (!communicator || communicator->closed ||
          (members[member] && members[member]->finished &&
           !communicator->device.failure))
        gone = ranks[member];
    }
    if (gone) {
      report({ncclRemoteError, concat(format(*first), " cannot finish: rank ",
                                      *gone, " has gone")});
      return true;
    }
    if (brokenRule)
      fail(CUDA_ERROR_LAUNCH_FAILED, *brokenRule);
    for (const std::weak_ptr<Communicator> &communicator : communicators)
      communicator.lock()->device.checkUsable();
    return false;
  }

  void noteFailure(const Failure &failure) override {
    report({ncclInvalidUsage, failure.what()});
  }

  void transfer() override {
    if (isMessage(*first)) {
      std::ranges::copy(sourceOf(calls[0]), targetOf(calls[1]).begin());
      return;
    }
    size_t piece = pieceBytes(*first);
    if (first->kind == Call::AllToAll) {
      for (size_t from = 0; from < calls.size(); ++from)
        for (size_t to = 0; to < calls.size(); ++to)
          std::copy_n(sourceOf(calls[from]).data() + to * piece, piece,
                      targetOf(calls[to]).data() + from * piece);
      return;
    }
    // Everything is read before anything is written, for calls in place.
    std::vector<std::byte> result;
    for (const Call &call : calls) {
      std::span<std::byte> source = sourceOf(call);
      if (call.kind == Call::AllGather || result.empty())
        result.insert(result.end(), source.begin(), source.end());
      else
        reduceInto(result, source.data(), call);
    }
    for (size_t rank = 0; rank < calls.size(); ++rank) {
      std::span<std::byte> target = targetOf(calls[rank]);
      size_t offset = first->kind == Call::ReduceScatter ? rank * piece : 0;
      std::copy_n(result.data() + offset, target.size(), target.data());
    }
  }

private:
  void report(const NcclFailure &failure) {
    for (const Call &call : calls)
      if (call.communicator && !call.communicator->failure)
        call.communicator->failure = failure;
  }

  std::vector<int> ranks;
  std::vector<std::weak_ptr<Communicator>> communicators;
  std::vector<Call> calls;
  std::optional<Call> first;
  std::map<uint64_t, uint64_t> groupOfThread;
  std::optional<std::string> brokenRule;
};

const char *Call::name() const {
  static constexpr const char *kNames[] = {"ncclAllGather",     "ncclAllReduce",
                                           "ncclReduceScatter", "ncclAlltoAll",
                                           "ncclSend",          "ncclRecv"};
  return kNames[kind];
}

void Call::validate() const {
  if (communicator->failure)
    throw NcclFailure(*communicator->failure);
  communicator->device.checkUsable();
  if (uint64_t version = Machine::get().settings().ncclVersion;
      version >= 21900 && version < 22600 &&
      communicator->groupedBy.value_or(threadNumber()) != threadNumber())
    fail(ncclInvalidUsage, format(*this),
         " races: from NCCL 2.19 to 2.25, non-blocking communicators that one "
         "thread grouped share that thread's state");
  if (reduction != ncclSum && reduction != ncclMax)
    fail(ncclInvalidArgument, "the emulator has no NCCL reduction ", reduction);
  if (peer < 0 || peer >= communicator->team->size())
    fail(ncclInvalidArgument, format(*this), " names no rank of ",
         communicator->team->size());
  if (count >> GlobalMemory::kWindowBits)
    fail(ncclInvalidArgument, format(*this), " is larger than any allocation");
  try {
    Machine::get().stream(stream, communicator->device);
    size_t sourceSize = sourceOf(*this).size(),
           targetSize = targetOf(*this).size();
    uint64_t own = communicator->rank * pieceBytes(*this);
    bool isInPlace = (kind == AllReduce && source == target) ||
                     (kind == AllGather && source == target + own) ||
                     (kind == ReduceScatter && target == source + own);
    if (!isInPlace && source < target + targetSize &&
        target < source + sourceSize)
      fail(ncclInvalidArgument, format(*this),
           ": its buffers overlap, but are not in place");
  } catch (const Failure &failure) {
    fail(ncclInvalidArgument, format(*this), ": ", failure.what());
  }
}

namespace {

/// This process's part in an operation whose other members are elsewhere. When
/// its stream comes to it, it writes each peer a letter: a line of signature, a
/// line for people, and that peer's share of the source. It ends when it has
/// every peer's, so a send still waits for its receive.
class RemoteOperation : public Meeting {
public:
  RemoteOperation(const Call &call, const WorkRef &work, std::string subject)
      : call(call), team(*call.communicator->team),
        subject(std::move(subject)) {
    members = {work};
    for (int rank = 0; rank < team.size(); ++rank)
      if (!isMessage(call) || rank == call.peer)
        missing.push_back(rank);
  }

  std::string describe() const override {
    return concat(format(call), " waits for rank ", missing.front());
  }
  bool awaitsOthers() const override { return true; }
  bool isCancelled() override { return call.communicator->closed; }
  void noteFailure(const Failure &failure) override {
    call.communicator->failure.emplace(ncclInvalidUsage, failure.what());
  }

  bool meetElsewhere() override {
    if (!std::exchange(written, true))
      for (int peer : missing)
        team.mailroom->put(team.addresses[peer], subjectFrom(call.kind),
                           letterTo(peer));
    std::erase_if(missing, [&](int peer) { return readLetter(peer); });
    return missing.empty();
  }

  void transfer() override {
    std::span<std::byte> target = targetOf(call);
    bool reduces =
        call.kind == Call::AllReduce || call.kind == Call::ReduceScatter;
    size_t offset = 0;
    for (const auto &[peer, share] : shares) {
      const auto *bytes = reinterpret_cast<const std::byte *>(share.data());
      if (reduces && offset > 0)
        reduceInto(target, bytes, call);
      else
        std::copy_n(bytes, share.size(), target.data() + offset);
      offset += share.size();
    }
  }

private:
  std::string subjectFrom(Call::Kind kind) const {
    return kind == Call::Send      ? subject + "-send"
           : kind == Call::Receive ? subject + "-receive"
                                   : subject;
  }

  std::string letterTo(int peer) const {
    std::span<std::byte> share = sourceOf(call);
    if (call.kind == Call::ReduceScatter || call.kind == Call::AllToAll)
      share = share.subspan(peer * pieceBytes(call), pieceBytes(call));
    return concat(signatureOf(call), "\n", format(call), "\n",
                  std::string_view(reinterpret_cast<const char *>(share.data()),
                                   share.size()));
  }

  bool readLetter(int peer) {
    // A rank may write and then go, so the questions come in the other order.
    bool gone = team.mailroom->hasGone(team.addresses[peer]);
    Call::Kind answer = call.kind == Call::Send      ? Call::Receive
                        : call.kind == Call::Receive ? Call::Send
                                                     : call.kind;
    std::optional<std::string> letter =
        team.mailroom->take(team.addresses[peer], subjectFrom(answer));
    if (!letter) {
      // As with NCCL, the stream stays blocked until the caller aborts.
      if (gone)
        call.communicator->failure.emplace(
            ncclRemoteError,
            concat(format(call), " cannot finish: rank ", peer, " has gone"));
      return false;
    }
    size_t first = letter->find('\n'), second = letter->find('\n', first + 1);
    if (letter->substr(0, first) != signatureOf(call))
      fail(CUDA_ERROR_LAUNCH_FAILED, format(call), " does not match ",
           letter->substr(first + 1, second - first - 1));
    shares[peer] = letter->substr(second + 1);
    return true;
  }

  Call call;
  const Team &team;
  std::string subject;
  bool written = false;
  std::vector<int> missing;
  std::map<int, std::string> shares;
};

std::optional<std::string> joinOperation(const Call &call, const WorkRef &work,
                                         uint64_t group) {
  Team &team = *call.communicator->team;
  int rank = call.communicator->rank;
  std::vector<int> ranks;
  if (isMessage(call))
    ranks = call.kind == Call::Send ? std::vector{rank, call.peer}
                                    : std::vector{call.peer, rank};
  else
    for (int each = 0; each < team.size(); ++each)
      ranks.push_back(each);
  Team::Channel &channel =
      isMessage(call) ? team.messages[{ranks[0], ranks[1]}] : team.collectives;
  size_t member = isMessage(call) ? call.kind == Call::Receive : rank;

  channel.calls.resize(ranks.size());
  if (team.mailroom) {
    work->meetings.push_back(std::make_shared<RemoteOperation>(
        call, work, concat(team.name, "-", channel.calls[member]++)));
    return std::nullopt;
  }
  auto [entry, isNew] = channel.open.try_emplace(channel.calls[member]++);
  if (isNew)
    entry->second = std::make_shared<Operation>(team, ranks);
  std::shared_ptr<Operation> operation = entry->second;
  work->meetings.push_back(operation);
  std::optional<std::string> brokenRule =
      operation->join(member, call, work, group);
  if (!operation->awaitsOthers())
    channel.open.erase(entry);
  return brokenRule;
}

Stream &streamOf(const Call &call) {
  return Machine::get().stream(call.stream, call.communicator->device);
}

/// A graph's calls go to the stream `instead` of their own.
void enqueueGroup(std::span<const Call> calls, Stream *instead) {
  static uint64_t groups = 0;
  uint64_t group = ++groups;
  Machine &machine = Machine::get();
  // A group is one kernel on each device: its calls progress together, and join
  // their streams. A device runs its groups in the order they were issued.
  std::map<Device *, WorkRef> works;
  std::optional<std::string> brokenRule;
  for (const Call &call : calls) {
    Device &device = call.communicator->device;
    WorkRef &work = works[&device];
    if (!work)
      work = machine.enqueue(device.communication);
    Machine::append(instead ? *instead : streamOf(call), work);
    call.communicator->lastWork = work;
    if (std::optional<std::string> broken = joinOperation(call, work, group);
        !brokenRule)
      brokenRule = broken;
  }
  machine.wake();
  if (brokenRule)
    fail(ncclInvalidUsage, *brokenRule);
}

/// A device's part of a group is one kernel. This is what decides whether it
/// can run beside another, and what it costs the host.
std::string describeKernel(std::span<const Call> calls) {
  std::map<std::string, int> names;
  for (const Call &call : calls)
    ++names[call.name()];
  std::string text;
  for (const auto &[name, count] : names)
    text += concat(text.empty() ? "" : " + ", count, " ", name);
  const Call &first = calls.front();
  const Config &config = first.communicator->config;
  // NCCL rounds the channels for messages up to a power of two.
  unsigned blocks = config.blocks;
  return concat(text, ", ", isMessage(first) ? std::bit_ceil(blocks) : blocks,
                " blocks", streamOf(first).priority < 0 ? ", priority" : "",
                config.blocking ? "" : ", new thread");
}

} // namespace

void issueGroup(std::span<const Call> calls) {
  std::vector<Call> direct;
  std::map<Stream *, std::vector<Call>> captured;
  std::map<Device *, std::set<Stream *>> streams;
  std::map<Device *, std::vector<Call>> kernels;
  for (const Call &call : calls) {
    Stream &stream = streamOf(call);
    checkUsable(stream);
    streams[&stream.device].insert(&stream);
    kernels[&stream.device].push_back(call);
    (stream.captured.capture ? captured[&stream] : direct).push_back(call);
  }
  for (auto &[stream, own] : captured) {
    if (streams[&stream->device].size() > 1)
      fail(ncclInvalidUsage, "the emulator captures a group only if each "
                             "device's calls are on one stream");
    std::vector<std::shared_ptr<char>> tokens;
    for (Call &call : own) {
      call.captureNumber =
          ++call.communicator->captured[{call.kind, call.peer}];
      tokens.push_back(call.communicator->graphToken);
    }
    issue(*stream,
          [own, tokens](Stream &target) { enqueueGroup(own, &target); });
  }
  for (const auto &[device, own] : kernels)
    ++Machine::get().counts.groups[describeKernel(own)];
  enqueueGroup(direct, nullptr);
}

} // namespace meshattn::emulator
