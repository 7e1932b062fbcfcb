// Stream capture, and the graphs that it makes.
//
// A capturing stream queues nothing. It keeps each call, with its arguments as
// they were, as a node that a launch of the graph makes again. Nodes are
// ordered only as their streams and events ordered them. A call that breaks one
// of CUDA's rules fails, and so does the rest of the capture.

#ifndef MESHATTN_RUNTIME_EMULATOR_GRAPH_H
#define MESHATTN_RUNTIME_EMULATOR_GRAPH_H

#include "emulator/Machine.h"

namespace meshattn::emulator {

/// Queues work on a stream that is not capturing.
using Command = std::function<void(Stream &)>;

struct Graph {
  struct Node {
    Device &device;
    std::set<size_t> after;
    Command command;
  };
  void launch(Stream &stream);

  std::vector<Node> nodes;
  /// Launches of one graph take turns, on whichever streams.
  WorkRef lastLaunch;
};

void beginCapture(Stream &stream, cuda::CUstreamCaptureMode mode);
Graph endCapture(Stream &stream);
cuda::CUstreamCaptureStatus captureStatus(const Stream &stream);
/// Forgets the captures that involve a device.
void dropCaptures(const Device &device);

/// Does `command` now, or keeps it if the stream is capturing.
void issue(Stream &stream, Command command);
/// Orders a stream after an event's record, where either is in a capture. A
/// stream that is in none joins the event's.
void waitInCapture(Stream &stream, const CapturePoint &recorded);

// In these checks, `what` completes "cannot".

/// Fails if a capture has made the stream unusable.
void checkUsable(const Stream &stream);
/// Fails if the stream is capturing, too.
void checkNotCapturing(const Stream &stream, const char *what);
/// Fails if an event's last record was in a capture, even one that has ended.
void checkNotCaptured(const CapturePoint &recorded, const char *what);
/// For a call that allocates or waits: fails if the mode of some capture
/// forbids this thread such calls.
void checkNoCaptureForbids(const char *what);

} // namespace meshattn::emulator

#endif // MESHATTN_RUNTIME_EMULATOR_GRAPH_H
