#include "emulator/Graph.h"

#include <algorithm>
#include <thread>

using namespace meshattn::cuda;

namespace meshattn::emulator {

struct Capture {
  CUstreamCaptureMode mode;
  std::thread::id thread;
  /// The one that began it, then those that joined. Empty once it has ended.
  std::vector<Stream *> streams;
  Graph graph;
  /// The first rule that was broken.
  std::optional<std::string> fault;
};

namespace {

std::vector<std::shared_ptr<Capture>> &openCaptures() {
  // Lives as long as the machine.
  static auto *all = new std::vector<std::shared_ptr<Capture>>;
  return *all;
}

[[noreturn]] void invalidate(Capture &capture, CUresult status,
                             const std::string &reason) {
  capture.fault = capture.fault.value_or(reason);
  throw Failure(status, reason);
}

void checkValid(const Capture &capture) {
  if (capture.fault)
    fail(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED,
         "the capture has failed: ", *capture.fault);
}

/// Events may outlive the capture, and must not keep its nodes.
Graph close(const std::shared_ptr<Capture> &capture) {
  for (Stream *stream : std::exchange(capture->streams, {}))
    stream->captured = {};
  std::erase(openCaptures(), capture);
  return std::move(capture->graph);
}

/// The capture that the default stream would have to wait for, if any.
Capture *blockingCapture(const Stream &stream) {
  if (&stream == &stream.device.defaultStream)
    for (const std::shared_ptr<Capture> &capture : openCaptures())
      for (const Stream *other : capture->streams)
        if (other->followsDefault && &other->device == &stream.device)
          return capture.get();
  return nullptr;
}

constexpr const char *kImplicit =
    "the default stream cannot be used while a blocking stream is capturing";

/// Whether every node comes before `last` or is among them.
bool leadsTo(const Graph &graph, std::set<size_t> last) {
  for (size_t index = graph.nodes.size(); index-- > 0;) {
    if (!last.contains(index))
      return false;
    last.insert(graph.nodes[index].after.begin(),
                graph.nodes[index].after.end());
  }
  return true;
}

} // namespace

void Graph::launch(Stream &stream) {
  Machine &machine = Machine::get();
  WorkRef start = machine.enqueue(stream);
  if (lastLaunch)
    start->after.push_back(lastLaunch);
  std::vector<WorkRef> ends;
  for (const Node &node : nodes) {
    Stream own{node.device};
    WorkRef gate = machine.enqueue(own);
    gate->after = {start};
    for (size_t earlier : node.after)
      gate->after.push_back(ends[earlier]);
    node.command(own);
    ends.push_back(own.last);
  }
  lastLaunch = machine.enqueue(stream);
  lastLaunch->after.insert(lastLaunch->after.end(), ends.begin(), ends.end());
}

void beginCapture(Stream &stream, CUstreamCaptureMode mode) {
  if (mode > CU_STREAM_CAPTURE_MODE_RELAXED)
    fail(CUDA_ERROR_INVALID_VALUE, "there is no capture mode ", mode);
  if (&stream == &stream.device.defaultStream)
    fail(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
         "the default stream cannot capture");
  if (stream.captured.capture)
    fail(CUDA_ERROR_ILLEGAL_STATE, "the stream is already capturing");
  stream.captured.capture =
      openCaptures().emplace_back(std::make_shared<Capture>(
          Capture{mode, std::this_thread::get_id(), {&stream}}));
}

Graph endCapture(Stream &stream) {
  auto [capture, last] = stream.captured;
  if (!capture)
    fail(CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
  if (capture->streams.front() != &stream)
    invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED,
               "a capture must end on the stream that began it");
  if (capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
      capture->thread != std::this_thread::get_id())
    invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD,
               "a capture must end on the thread that began it");
  Graph graph = close(capture);
  checkValid(*capture);
  if (!leadsTo(graph, last))
    fail(CUDA_ERROR_STREAM_CAPTURE_UNJOINED,
         "the capture forked to a stream whose work it has not waited for");
  return graph;
}

CUstreamCaptureStatus captureStatus(const Stream &stream) {
  if (blockingCapture(stream))
    fail(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, kImplicit);
  if (!stream.captured.capture)
    return CU_STREAM_CAPTURE_STATUS_NONE;
  return stream.captured.capture->fault ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                        : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

void dropCaptures(const Device &device) {
  auto isThere = [&](const Stream *stream) {
    return &stream->device == &device;
  };
  for (const std::shared_ptr<Capture> &capture : std::vector(openCaptures()))
    if (std::ranges::any_of(capture->streams, isThere))
      close(capture);
}

void issue(Stream &stream, Command command) {
  checkUsable(stream);
  auto &[capture, last] = stream.captured;
  if (!capture)
    return command(stream);
  std::vector<Graph::Node> &nodes = capture->graph.nodes;
  nodes.push_back({stream.device, last, std::move(command)});
  last = {nodes.size() - 1};
}

void waitInCapture(Stream &stream, const CapturePoint &recorded) {
  std::shared_ptr<Capture> &own = stream.captured.capture;
  if (!recorded.capture || recorded.capture->streams.empty()) {
    if (own)
      invalidate(*own, CUDA_ERROR_STREAM_CAPTURE_ISOLATION,
                 "a capturing stream cannot wait for an event from outside its "
                 "capture");
    checkNotCaptured(recorded, "wait for");
  }
  checkValid(*recorded.capture);
  if (own && own != recorded.capture) {
    constexpr const char *kMerge = "a wait cannot merge two captures";
    recorded.capture->fault = kMerge;
    invalidate(*own, CUDA_ERROR_STREAM_CAPTURE_MERGE, kMerge);
  }
  if (&stream == &stream.device.defaultStream)
    invalidate(*recorded.capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
               "the default stream cannot join a capture");
  if (!own) {
    own = recorded.capture;
    own->streams.push_back(&stream);
  }
  stream.captured.nodes.insert(recorded.nodes.begin(), recorded.nodes.end());
}

void checkUsable(const Stream &stream) {
  if (Capture *capture = blockingCapture(stream))
    invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, kImplicit);
  if (stream.captured.capture)
    checkValid(*stream.captured.capture);
}

void checkNotCapturing(const Stream &stream, const char *what) {
  checkUsable(stream);
  if (stream.captured.capture)
    invalidate(*stream.captured.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
               concat("cannot ", what, " a stream that is capturing"));
}

void checkNotCaptured(const CapturePoint &recorded, const char *what) {
  if (recorded.capture)
    invalidate(*recorded.capture, CUDA_ERROR_CAPTURED_EVENT,
               concat("cannot ", what,
                      " an event that was last recorded in a capture"));
}

void checkNoCaptureForbids(const char *what) {
  for (const std::shared_ptr<Capture> &capture : openCaptures())
    if (capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL ||
        (capture->mode == CU_STREAM_CAPTURE_MODE_THREAD_LOCAL &&
         capture->thread == std::this_thread::get_id()))
      invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                 concat("cannot ", what, " during a capture"));
}

} // namespace meshattn::emulator
