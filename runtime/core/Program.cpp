#include "core/Program.h"

#include "core/Error.h"
#include "core/Polling.h"
#include "core/TensorMap.h"

#include <algorithm>

namespace meshattn::runtime {
namespace {

/// How far a CPU stream's thread has come.
class Progress {
public:
  static constexpr int64_t kNotStarted = -1, kEnded = INT64_MAX;

  void reach(int64_t step) {
    std::lock_guard lock(mutex);
    reached = step;
    moved.notify_one();
  }
  void await(int64_t step) {
    std::unique_lock lock(mutex);
    moved.wait(lock, [&] { return reached >= step; });
  }

private:
  std::mutex mutex;
  std::condition_variable moved;
  int64_t reached = kNotStarted;
};

/// Resolving every rank's commands in every process is cheap only for a few. In
/// a larger job a mismatch shows as a timeout.
void checkSmallMesh(const Artifact &artifact) {
  constexpr int kMostRanks = 64;
  if (artifact.rankCount > kMostRanks)
    return;
  std::vector<Schedule> all;
  all.reserve(artifact.rankCount);
  for (int rank = 0; rank < artifact.rankCount; ++rank)
    all.emplace_back(artifact, rank, kMaxSteps / artifact.rankCount);
  checkCollectivesMatch(all);
}

bool overlap(const Buffer &a, const Buffer &b) {
  for (size_t i = 0; i < a.shards.size(); ++i) {
    auto first = reinterpret_cast<uintptr_t>(a.shards[i]),
         second = reinterpret_cast<uintptr_t>(b.shards[i]);
    if (std::max(first, second) <
        std::min(first + a.shardBytes, second + b.shardBytes))
      return true;
  }
  return false;
}

} // namespace

/// The artifact's kernels on one device.
struct Program::Code {
  std::vector<std::shared_ptr<Image>> images;
  std::vector<std::unique_ptr<Kernel>> kernels;
};

struct Program::RankState {
  std::byte *addressOf(const Range &range) const {
    return addresses[range.slot] + range.offset;
  }

  const Code *code = nullptr;
  /// By slot, for the run in progress.
  std::vector<std::byte *> addresses;
  /// For each of the schedule's views, its map and the address in that.
  std::vector<EncodedMap> maps;
  std::vector<std::byte *> mapped;
  /// CUDA: the artifact's events, then one that forks and joins the streams.
  std::vector<std::unique_ptr<Event>> events;
  /// CPU: by stream.
  std::array<Progress, 2> progress;
};

Program::Program(std::shared_ptr<Session> owner,
                 std::shared_ptr<const Artifact> source, bool callerWorkspace,
                 std::optional<int> playedRank)
    : session(std::move(owner)), artifact(std::move(source)),
      states(session->ranks().size()) {
  const format::Program &program = *artifact->program;
  std::span ranks = session->ranks();
  require(artifact->rankCount == session->rankCount(), "the artifact is for ",
          artifact->rankCount, " ranks, but the session has ",
          session->rankCount());
  for (const Rank &rank : ranks)
    if (code.try_emplace(rank.device).second)
      rank.device->checkRuns(program);

  schedules.reserve(ranks.size());
  for (const Rank &rank : ranks)
    usesTransfer |=
        schedules
            .emplace_back(*artifact, playedRank.value_or(rank.number),
                          kMaxSteps / ranks.size())
            .usesTransfer;
  bool hasAllRanks = std::ssize(ranks) == artifact->rankCount;
  if (hasAllRanks)
    checkCollectivesMatch(schedules);
  else if (session->job())
    checkSmallMesh(*artifact);

  for (auto &[device, loaded] : code)
    for (const format::Kernel *kernel : Items(program.kernels())) {
      std::string_view image(
          reinterpret_cast<const char *>(kernel->image()->data()),
          kernel->image()->size());
      loaded.images.push_back(session->shareImage(*device, image));
      loaded.kernels.push_back(loaded.images.back()->findKernel(*kernel));
    }
  for (size_t i = 0; i < ranks.size(); ++i) {
    states[i].code = &code.at(ranks[i].device);
    states[i].addresses.resize(artifact->workspaceSlot() + 1);
    states[i].maps.resize(schedules[i].views.size());
    states[i].mapped.resize(schedules[i].views.size());
    fitPersistentGrids(schedules[i], *ranks[i].device);
    while (session->isAsynchronous() && usesTransfer &&
           states[i].events.size() <= program.event_count())
      states[i].events.push_back(ranks[i].device->createEvent(false));
  }
  if (!callerWorkspace)
    workspace.emplace(session->workspace(), program.workspace_bytes());
  session->prepare(*artifact, schedules);
  if (hasAllRanks && session->communicatorKind() == MeshAttnCommunicatorNccl)
    rounds = findRounds(schedules);
}

Program::~Program() { session->drain(); }

void Program::fitPersistentGrids(Schedule &schedule,
                                 const Device &device) const {
  int64_t all = device.multiprocessorCount();
  int64_t unspared =
      std::max<int64_t>(all - session->spareMultiprocessors(), 1);
  for (Step &step : schedule.steps) {
    const format::Launch *launch = step.command->action_as_Launch();
    if (!launch || all == 0)
      continue;
    if (int64_t each = artifact->program->kernels()
                           ->Get(launch->kernel())
                           ->blocks_per_multiprocessor())
      step.value = std::min(
          step.value, each * (launch->beside_collective() ? unspared : all));
  }
}

void Program::checkBuffers(std::span<const Buffer *const> buffers) const {
  size_t argumentCount = artifact->arguments.size();
  auto name = [&](size_t slot) {
    bool isArgument = slot < argumentCount;
    return concat(isArgument ? "argument " : "result ",
                  isArgument ? slot : slot - argumentCount, " (",
                  artifact->tensorAt(slot).name, ")");
  };
  for (size_t slot = 0; slot < buffers.size(); ++slot) {
    const MeshAttnTensor &tensor = artifact->tensorAt(slot);
    const Buffer *buffer = buffers[slot];
    auto refuse = [&](const auto &...parts) {
      require(false, name(slot), parts...);
    };
    if (tensor.alias >= 0) {
      if (buffer && buffer != buffers[tensor.alias])
        refuse(" is left in ", name(tensor.alias),
               "; pass that buffer, or null");
    } else if (!buffer) {
      refuse(" is null");
    } else if (buffer->session != session) {
      refuse(" belongs to another session");
    } else if (buffer->layout != tensor.layout) {
      refuse(" must be ", tensor.description, ", but its buffer is ",
             buffer->layout.describe());
    }
  }
  for (size_t slot = argumentCount; slot < buffers.size(); ++slot) {
    int alias = artifact->tensorAt(slot).alias;
    size_t written = alias >= 0 ? alias : slot;
    for (size_t other = 0; other < slot; ++other)
      if (other != written && artifact->tensorAt(other).alias < 0 &&
          overlap(*buffers[written], *buffers[other]))
        require(false, name(slot), " shares memory with ", name(other),
                "; give each result its own");
  }
}

void Program::bind(std::span<const Buffer *const> buffers,
                   void *const *workspaces) {
  uint64_t workspaceBytes = artifact->program->workspace_bytes();
  require(workspaces || workspace || workspaceBytes == 0,
          "the program was created without a workspace, so each run must bring "
          "one");
  for (size_t i = 0; i < states.size(); ++i) {
    std::vector<std::byte *> &addresses = states[i].addresses;
    for (size_t slot = 0; slot < buffers.size(); ++slot)
      addresses[slot] = buffers[slot] ? buffers[slot]->shards[i] : nullptr;
    if (workspaces)
      addresses.back() =
          checkAddress(workspaces[i], workspaceBytes, "a workspace");
    else
      addresses.back() =
          workspace ? workspace->shards().memory[i].get() : nullptr;
    encodeMaps(i);
  }
}

// A launch copies its parameters, so this does not disturb earlier runs.
void Program::encodeMaps(size_t rank) {
  RankState &state = states[rank];
  const std::vector<View> &views = schedules[rank].views;
  for (size_t i = 0; i < views.size(); ++i) {
    std::byte *address = state.addresses[views[i].slot] + views[i].offset;
    if (address == state.mapped[i])
      continue;
    state.maps[i] =
        session->ranks()[rank].device->encode(*views[i].map, address);
    state.mapped[i] = address;
  }
}

void Program::poison() {
  for (size_t slot = artifact->arguments.size();
       slot <= artifact->workspaceSlot(); ++slot) {
    bool isWorkspace = slot == artifact->workspaceSlot();
    uint64_t bytes = isWorkspace ? artifact->program->workspace_bytes()
                                 : artifact->tensorAt(slot).layout.shardBytes();
    if (bytes > 0 && (isWorkspace || artifact->tensorAt(slot).alias < 0))
      for (size_t i = 0; i < states.size(); ++i)
        session->ranks()[i].streams[kCompute]->fill(states[i].addresses[slot],
                                                    0xFF, bytes);
  }
}

void Program::pin() {
  for (const auto &[device, loaded] : code)
    for (const std::shared_ptr<Image> &image : loaded.images)
      session->pin(image);
  if (workspace)
    workspace->pin();
}

void Program::run(std::span<const Buffer *const> buffers,
                  const MeshAttnRunOptions &options) {
  checkBuffers(buffers);
  bool isTimed = (options.flags & (MeshAttnRunTime | MeshAttnRunTrace)) != 0;
  isCaptured = session->isCapturing();
  require(
      !isCaptured || !isTimed,
      "a run cannot be timed or traced while it is captured in a CUDA graph");
  if (isCaptured)
    pin();
  bind(buffers, options.workspaces);
  profile.reset();
  if (isTimed)
    profile = std::make_unique<Profile>(
        *session, schedules, (options.flags & MeshAttnRunTrace) != 0);
  try {
    // Processes have no common clock, so their times count from a barrier.
    if (profile && session->job())
      session->confer("start a timed run",
                      [](const Job &job) { job.allGather(0); });
    if (!isCaptured)
      session->markBusy();
    if (options.flags & MeshAttnRunPoison)
      poison();
    if (profile)
      profile->start();
    if (session->isAsynchronous() || !usesTransfer) {
      session->runTogether(states.size(),
                           [this](size_t rank) { issueBothStreams(rank); });
    } else {
      for (RankState &state : states)
        for (Progress &progress : state.progress)
          progress.reach(Progress::kNotStarted);
      session->runTogether(2 * states.size(), [this](size_t member) {
        runOneStream(member / 2, member % 2);
      });
    }
  } catch (...) {
    profile.reset();
    throw;
  }
  rounds.clear();
  for (size_t i = 0; i < schedules.size(); ++i)
    session->bytesSent[i] += schedules[i].bytesSent;
}

void Program::issueBothStreams(size_t rank) {
  const Schedule &schedule = schedules[rank];
  const auto &streams = session->ranks()[rank].streams;
  const auto &events = states[rank].events;
  auto order = [&](size_t first, size_t second) {
    if (!schedule.usesTransfer)
      return;
    streams[first]->record(*events.back());
    streams[second]->wait(*events.back());
  };
  order(kCompute, kTransfer);
  for (size_t index = 0; index < schedule.steps.size(); ++index) {
    const Step &step = schedule.steps[index];
    if (const format::Record *record = step.command->action_as_Record()) {
      if (schedule.usesTransfer)
        streams[step.stream()]->record(*events[record->event()]);
    } else if (const format::Wait *wait = step.command->action_as_Wait()) {
      if (schedule.usesTransfer)
        streams[step.stream()]->wait(*events[wait->event()]);
    } else {
      issue(rank, index);
    }
  }
  order(kTransfer, kCompute);
  if (profile)
    profile->finish(rank);
}

void Program::runOneStream(size_t rank, size_t stream) {
  const std::vector<Step> &steps = schedules[rank].steps;
  std::array<Progress, 2> &progress = states[rank].progress;
  try {
    for (size_t index = 0; index < steps.size(); ++index) {
      const Step &step = steps[index];
      if (step.stream() != stream)
        continue;
      if (step.command->action_as_Record())
        progress[stream].reach(static_cast<int64_t>(index));
      else if (step.command->action_as_Wait())
        progress[steps[step.value].stream()].await(step.value);
      else
        issue(rank, index);
    }
  } catch (...) {
    // The other stream must see the failure before it is let go.
    session->stop(std::current_exception());
  }
  progress[stream].reach(Progress::kEnded);
  if (profile && stream == kCompute) {
    progress[kTransfer].await(Progress::kEnded);
    profile->finish(rank);
  }
}

void Program::issue(size_t rank, size_t index) {
  if (session->isStopped())
    failCancelled();
  const Schedule &schedule = schedules[rank];
  const Step &step = schedule.steps[index];
  const RankState &state = states[rank];
  Stream &stream = *session->ranks()[rank].streams[step.stream()];
  std::span ranges = schedule.rangesOf(step);
  auto address = [&](size_t i) { return state.addressOf(ranges[i]); };
  bool traced = profile && profile->traced;
  if (traced)
    profile->mark(rank, index, false, stream);
  try {
    if (step.command->action_as_Launch()) {
      launch(rank, step, stream);
    } else if (const format::Collective *stored =
                   step.command->action_as_Collective()) {
      MeshAttnCollective collective = schedule.collectives[step.value];
      collective.source = address(0);
      collective.target = address(1);
      collective.stream = stream.handle();
      int combine = stored->combine_kernel();
      keepInStep(rank, step.value, /*issued=*/false);
      if (movesData(collective)) {
        session->communicator().issue(
            collective, *stored,
            combine < 0 ? nullptr : state.code->kernels[combine].get());
        if (session->isAsynchronous() && !isCaptured &&
            collective.followers == 0)
          session->watch(rank, stream, labelOf(*step.command));
      }
      keepInStep(rank, step.value, /*issued=*/true);
    } else {
      stream.copy(address(1), address(0), ranges[0].bytes);
    }
  } catch (const Error &error) {
    failIn(schedule.rank, labelOf(*step.command), error);
  }
  if (traced)
    profile->mark(rank, index, true, stream);
}

void Program::launch(size_t rank, const Step &step, Stream &stream) {
  const Schedule &schedule = schedules[rank];
  RankState &state = states[rank];
  const format::Launch &stored = *step.command->action_as_Launch();
  std::span ranges = schedule.rangesOf(step);
  size_t scalarCount = Items(stored.scalars()).size(),
         mapCount = Items(stored.tensor_maps()).size();

  std::array<int64_t, kMaxParameters> parameters;
  for (size_t i = 0; i < ranges.size(); ++i)
    parameters[i] = reinterpret_cast<int64_t>(state.addressOf(ranges[i]));
  std::copy_n(schedule.scalars.data() + step.firstScalar, scalarCount,
              parameters.data() + ranges.size());
  std::array<EncodedMap *, kMaxTensorMaps> maps;
  for (size_t i = 0; i < mapCount; ++i)
    maps[i] = &state.maps[schedule.viewsUsed[step.firstView + i]];

  if (int counters = stored.counters();
      counters >= 0 && ranges[counters].bytes > 0)
    stream.fill(state.addressOf(ranges[counters]), 0, ranges[counters].bytes);
  stream.launch(*state.code->kernels[stored.kernel()], step.value,
                {parameters.data(), ranges.size() + scalarCount},
                {maps.data(), mapCount});
}

void Program::keepInStep(size_t rank, size_t collective, bool issued) {
  if (rounds.empty() || collective >= rounds[rank].size() ||
      schedules[rank].collectives[collective].followers > 0)
    return;
  auto await = [&](uint64_t count) {
    pollUntil([&] {
      if (session->isStopped())
        failCancelled();
      return arrivals >= count;
    });
  };
  const Round &round = rounds[rank][collective];
  uint64_t start = 2 * round.before + (issued ? round.size : 0);
  await(start);
  ++arrivals;
  await(start + round.size);
}

const Profile &Program::finishedProfile(MeshAttnRunFlag flag) {
  bool wantsTrace = flag == MeshAttnRunTrace;
  require(profile && (profile->traced || !wantsTrace),
          "the program's latest run failed or did not have the flag ",
          wantsTrace ? "MeshAttnRunTrace" : "MeshAttnRunTime");
  session->synchronize();
  return *profile;
}

} // namespace meshattn::runtime
