"""What a worker of `Bench` does: it readies and checks the sides of one program, and times them."""

import itertools
import statistics
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch.profiler import ProfilerActivity, profile

from gpu_kit import sides, workloads
from gpu_kit.cases import Timed
from gpu_kit.compiler import Compiler
from gpu_kit.steps import Entry
from harness import peers

# The sides take turns, so that each meets the same clocks and temperature.
TURNS = 5
TURN_SECONDS = 0.01
MOST_CALLS_A_TURN = 10
# More than the host takes to issue a call.
HEAD_START_CYCLES = 10**6


@dataclass
class Form:
    """One way to call a side."""

    call: peers.Call
    entry: Entry
    seconds: list[float] = field(default_factory=list)


class Timer:
    def __init__(self, program: Timed, named: Mapping[str, Compiler | str], device: str) -> None:
        """A side is what compiles the program, or the name of a peer."""
        self.work, self.device = workloads.work_for(program), device
        self.forms: dict[str, list[Form]] = {}
        self.failures: dict[str, Entry] = {}
        for name, side in named.items():
            try:
                self.forms[name] = self._ready(program, side)
            except Exception as error:
                self.failures[name] = {"ok": False, "failure": repr(error)}
        # What the job before and the checks left in PyTorch's cache.
        torch.cuda.empty_cache()

    def _ready(self, program: Timed, side: Compiler | str) -> list[Form]:
        """A kernel may refuse some of the forms, but not all."""
        if isinstance(side, Compiler):
            with side.artifact(program) as artifact:
                calls = sides.ours(artifact.read_bytes(), self.device, self.work)
        else:
            calls = sides.theirs(side, self.device, self.work)
            # Making Flex's mask takes gigabytes, which the other workers need.
            torch.cuda.empty_cache()
        forms, refusals = [], []
        for call in calls:
            try:
                verdicts = self.work.verdicts(list(map(peers.to_array, call())))
            except RuntimeError as error:
                refusals.append(error)
                continue
            entry: Entry = {name: str(verdict) for name, verdict in verdicts.items()}
            forms.append(Form(call, {"ok": all(x.holds for x in verdicts.values()), **entry}))
        if not forms:
            raise refusals[0]
        return forms

    def _time(self, call: peers.Call, count: int) -> list[float]:
        """The calls queue up behind an idle kernel, so the host's time does not count."""
        if self.device == "cpu":
            start = time.perf_counter()
            call()
            return [time.perf_counter() - start]
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]  # type: ignore[no-untyped-call]
        torch.cuda._sleep((count + 1) * HEAD_START_CYCLES)  # type: ignore[no-untyped-call]
        for event in events:
            call()
            event.record()
        torch.cuda.synchronize()
        return [a.elapsed_time(b) / 1e3 for a, b in itertools.pairwise(events)]

    def _profile(self, call: peers.Call) -> Entry:
        """The microseconds of each kernel in one call, if the host allows profiling."""
        if self.device == "cpu":
            return {"kernels": {}}
        try:
            with profile(activities=[ProfilerActivity.CUDA]) as recorded:
                call()
                torch.cuda.synchronize()
            events = [x for x in recorded.key_averages() if x.device_time_total]
        except (RuntimeError, AssertionError) as error:
            # A fault of the call itself recurs here.
            torch.cuda.synchronize()
            return {"kernels": {}, "profiler": repr(error)}
        return {"kernels": {x.key: round(x.device_time_total, 1) for x in events}}

    def measure(self) -> dict[str, Entry]:
        """By side, for its fastest form."""
        forms = [form for each in self.forms.values() for form in each]
        counts = [round(TURN_SECONDS / self._time(form.call, 1)[0]) for form in forms]
        for _ in range(TURNS if self.device == "cuda" else 1):
            for form, count in zip(forms, counts, strict=True):
                form.seconds += self._time(form.call, min(max(count, 1), MOST_CALLS_A_TURN))
        entries = dict(self.failures)
        for name, each in self.forms.items():
            best = min(each, key=lambda form: statistics.median(form.seconds))
            entries[name] = best.entry | {
                "torch": torch.__version__,
                "seconds": best.seconds,
                **self._profile(best.call),
                **workloads.rate(self.work, statistics.median(best.seconds)),
            }
        return entries
