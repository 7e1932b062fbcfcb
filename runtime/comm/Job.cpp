#include "comm/Job.h"

#include "comm/Launchers.h"
#include "core/Library.h"
#include "core/Polling.h"

#include <array>
#include <climits>
#include <future>
#include <mutex>
#include <sched.h>
#include <unistd.h>

namespace meshattn::runtime {
namespace {

/// Processes start and end at different times, however short the timeout.
constexpr double kLeastLaunchSeconds = 30;
/// MPI counts in ints, and a finished chunk shows that a long message moves.
constexpr uint64_t kChunkBytes = 16 << 20;

/// The one that the process already has, or else the first that is installed,
/// starting with the launcher's family.
const char *chooseLibrary() {
  std::vector<const char *> names(std::begin(mpi::kMpichLibraries),
                                  std::end(mpi::kMpichLibraries));
  std::optional<LaunchedProcess> launch = LaunchedProcess::find();
  bool wantsMpich = launch && launch->launcher->mpi == Launcher::Mpich;
  names.insert(wantsMpich ? names.end() : names.begin(), mpi::kLibrary);
  for (int mode : {RTLD_NOLOAD, RTLD_GLOBAL})
    for (const char *name : names)
      if (dlopen(name, RTLD_NOW | mode))
        return name;
  return names.front();
}

/// The process's one MPI, which is never destroyed.
class Mpi : public mpi::Api {
public:
  static Mpi &get() {
    static auto *instance = new Mpi;
    return *instance;
  }

  void check(int code) const {
    if (code == 0)
      return;
    std::array<char, mpi::kMaxErrorString> text{};
    int length = 0;
    MPI_Error_string(code, text.data(), &length);
    fail(MeshAttnCodeCommunication, "MPI failed: ", text.data());
  }

  bool hasEnded() const {
    int ended = 0;
    MPI_Finalized(&ended);
    return ended != 0;
  }

  void start(const Pulse &pulse) {
    std::lock_guard lock(mutex);
    if (broken || hasEnded())
      fail(MeshAttnCodeCommunication, "MPI has ",
           broken ? "failed" : "been finalized",
           " in this process; start the job again");
    int started = 0, level = 0;
    check(MPI_Initialized(&started));
    if (!started)
      startOwn(pulse);
    check(MPI_Query_thread(&level));
    require(level >= mpi::kThreadSerialized,
            "MPI was started without MPI_THREAD_SERIALIZED; ask "
            "MPI_Init_thread for that or more");
  }

  mpi::Comm readComm(const void *handle) const {
    mpi::Comm comm = nullptr;
    std::memcpy(static_cast<void *>(&comm), handle, handleBytes);
    return comm;
  }

  /// A library that does not understand the launcher makes each process a job
  /// of its own.
  void checkIsLaunchers(int worldSize) const {
    if (std::optional<LaunchedProcess> launch = LaunchedProcess::find();
        launch && worldSize == 1 && (launch->size || launch->rank > 0))
      fail(MeshAttnCodeUnavailable, launch->launcher->name,
           " started several processes, but ", path,
           " sees only this one; set MESHATTN_MPI_LIBRARY to the launcher's "
           "MPI library, or use this library's launcher");
  }

  std::mutex mutex;
  /// Requests were abandoned, and any further call could write their buffers.
  std::atomic<bool> broken = false;

private:
  Mpi() : path(getSetting("MESHATTN_MPI_LIBRARY", "")) {
    if (path.empty())
      path = chooseLibrary();
    // Open MPI's plug-ins look for its symbols in the global scope. So must we:
    // a program that links it has its own copies of the handles' objects.
    Library library(path, "MPI",
                    "install Open MPI or MPICH, or set MESHATTN_MPI_LIBRARY to "
                    "the path of the launcher's library",
                    RTLD_GLOBAL);
    void (*mpichMark)() = nullptr;
    library.bind(mpichMark, mpi::kMpichSymbol, false);
#define BIND(type, field, symbol, value, standard)                             \
  field = static_cast<mpi::type>(mpichMark ? reinterpret_cast<void *>(value)   \
                                           : dlsym(RTLD_DEFAULT, #symbol));
    MESHATTN_MPI_HANDLES(BIND)
#undef BIND
    if (!world)
      fail(MeshAttnCodeUnavailable, path,
           " has neither Open MPI's binary interface nor MPICH's");
    if (mpichMark) {
      ignoreStatus = reinterpret_cast<mpi::Status *>(mpi::kMpichStatusIgnore);
      handleBytes = sizeof(int);
    }
#define BIND(name, parameters) library.bind(name, #name, true);
    MESHATTN_MPI_FUNCTIONS(BIND)
#undef BIND
  }

  /// Starting and ending block until all processes come, and belong on one
  /// thread. So they get their own, which can be left behind.
  void startOwn(const Pulse &pulse) {
    std::future<int> started = onStart.get_future();
    std::thread([this] {
      int level = 0;
      onStart.set_value(
          MPI_Init_thread(nullptr, nullptr, mpi::kThreadSerialized, &level));
      onExit.get_future().wait();
      onEnd.set_value(hasEnded() ? 0 : MPI_Finalize());
    }).detach();
    broken = true;
    StallTimer stall(pulse, kLeastLaunchSeconds);
    while (started.wait_for(std::chrono::milliseconds(50)) !=
           std::future_status::ready)
      stall.check([] { return "the other processes to start MPI"; });
    check(started.get());
    broken = false;
    endSeconds = std::max(pulse.timeoutSeconds, kLeastLaunchSeconds);
    on_exit([](int status, void *) { get().end(status); }, nullptr);
  }

  /// A process that fails leaves at once, which tells the launcher.
  void end(int status) {
    if (status != 0 || broken || getpid() != starter)
      return;
    std::future<int> ended = onEnd.get_future();
    onExit.set_value();
    ended.wait_for(std::chrono::duration<double>(endSeconds));
  }

  std::string path;
  size_t handleBytes = sizeof(void *);
  std::promise<int> onStart, onEnd;
  std::promise<void> onExit;
  double endSeconds = 0;
  pid_t starter = getpid();
};

} // namespace

template <typename Call>
void Job::Messages::start(int peer, const Call &call) {
  Mpi &mpi = Mpi::get();
  std::lock_guard lock(mpi.mutex);
  mpi::Request request = nullptr;
  mpi.check(call(mpi, &request));
  pending.emplace_back(peer, request);
}

template <typename Call>
void Job::Messages::startChunks(int peer, uint64_t bytes, const Call &call) {
  uint64_t offset = 0;
  do {
    start(peer, [&](Mpi &mpi, mpi::Request *request) {
      return call(mpi, offset,
                  static_cast<int>(std::min(kChunkBytes, bytes - offset)),
                  request);
    });
    offset += kChunkBytes;
  } while (offset < bytes);
}

void Job::Messages::send(int peer, const void *source, uint64_t bytes) {
  startChunks(peer, bytes,
              [&](Mpi &mpi, uint64_t offset, int count, mpi::Request *request) {
                return mpi.MPI_Issend(
                    static_cast<const std::byte *>(source) + offset, count,
                    mpi.byte, peer, channel, job.comm, request);
              });
}

void Job::Messages::receive(int peer, void *target, uint64_t bytes) {
  startChunks(peer, bytes,
              [&](Mpi &mpi, uint64_t offset, int count, mpi::Request *request) {
                return mpi.MPI_Irecv(static_cast<std::byte *>(target) + offset,
                                     count, mpi.byte, peer, channel, job.comm,
                                     request);
              });
}

void Job::Messages::finish(double leastSeconds) {
  Mpi &mpi = Mpi::get();
  StallTimer stall(job.pulse, leastSeconds);
  pollUntil([&] {
    std::lock_guard lock(mpi.mutex);
    if (!mpi.broken)
      for (auto entry = pending.begin(); entry != pending.end();) {
        int done = 0;
        mpi.check(mpi.MPI_Test(&entry->second, &done, mpi.ignoreStatus));
        if (done)
          job.pulse.beat();
        entry = done ? pending.erase(entry) : entry + 1;
      }
    if (!pending.empty())
      stall.check([&] {
        int peer = pending.front().first;
        return peer < 0 ? "the other processes" : concat("rank ", peer);
      });
    return pending.empty();
  });
}

Job::Messages::~Messages() {
  if (pending.empty())
    return;
  Mpi &mpi = Mpi::get();
  std::lock_guard lock(mpi.mutex);
  mpi.broken = true;
  for (auto &[peer, request] : pending)
    if (peer >= 0 && request)
      mpi.MPI_Cancel(&request);
}

Job::Job(Pulse &pulse, const void *given, int rankCount) : pulse(pulse) {
  Mpi &mpi = Mpi::get();
  mpi.start(pulse);
  Messages copying(*this, kHostChannel);
  copying.start(-1, [&](Mpi &, mpi::Request *request) {
    mpi::Comm parent = given ? mpi.readComm(given) : mpi.world;
    mpi.check(mpi.MPI_Comm_size(parent, &size));
    mpi.check(mpi.MPI_Comm_rank(parent, &rank));
    if (!given)
      mpi.checkIsLaunchers(size);
    require(size == rankCount, "the mesh has ", rankCount,
            rankCount == 1 ? " rank" : " ranks", ", but MPI has ", size,
            size == 1 ? " process" : " processes",
            "; start one for each rank, as with mpirun -n ", rankCount);
    return mpi.MPI_Comm_idup(parent, &comm, request);
  });
  copying.finish(kLeastLaunchSeconds);
  {
    std::lock_guard lock(mpi.mutex);
    mpi.check(mpi.MPI_Comm_set_errhandler(comm, mpi.returnErrors));
  }
  findNeighbours();
}

Job::~Job() {
  Mpi &mpi = Mpi::get();
  std::lock_guard lock(mpi.mutex);
  if (!mpi.broken && !mpi.hasEnded())
    mpi.MPI_Comm_free(&comm);
}

void Job::findNeighbours() {
  struct Place {
    std::array<char, HOST_NAME_MAX + 1> host;
    cpu_set_t cores;
  } mine{};
  gethostname(mine.host.data(), HOST_NAME_MAX);
  if (sched_getaffinity(0, sizeof mine.cores, &mine.cores) != 0)
    CPU_SET(0, &mine.cores);
  std::vector<Place> places = allGather(mine);
  for (int other = 0; other < size; ++other) {
    Place &place = places[other];
    if (place.host != mine.host)
      continue;
    CPU_AND(&place.cores, &place.cores, &mine.cores);
    nodeRank += other < rank;
    coreSharers += CPU_COUNT(&place.cores) > 0;
  }
}

std::string Job::allGatherBytes(const void *mine, int bytes) const {
  // A collective cannot be cancelled, so a failure leaves MPI this memory: what
  // it gathers, and then what it sends.
  size_t total = static_cast<size_t>(bytes) * size;
  auto *memory = new std::string(total, '\0');
  memory->append(static_cast<const char *>(mine), bytes);
  Messages messages(*this, kHostChannel);
  messages.start(-1, [&](Mpi &mpi, mpi::Request *request) {
    return mpi.MPI_Iallgather(memory->data() + total, bytes, mpi.byte,
                              memory->data(), bytes, mpi.byte, comm, request);
  });
  messages.finish();
  return std::unique_ptr<std::string>(memory)->substr(0, total);
}

std::vector<std::string> Job::gather(const std::string &mine) const {
  std::vector<size_t> lengths = allGather(mine.size());
  std::vector<std::string> texts = {mine};
  texts.reserve(size);
  Messages messages(*this, kHostChannel);
  if (rank != 0)
    messages.send(0, mine.data(), mine.size());
  for (int peer = 1; rank == 0 && peer < size; ++peer)
    messages.receive(peer, texts.emplace_back(lengths[peer], '\0').data(),
                     lengths[peer]);
  messages.finish();
  return texts;
}

} // namespace meshattn::runtime
