"""What NVIDIA's assembler makes of a kernel's PTX."""

import re
import subprocess
import sysconfig
import tempfile
from collections import deque
from collections.abc import Container, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from devtool.environment import BUILD
from harness.commands import CommandError, Commands, tuning_option

TOOLS = Path(sysconfig.get_path("purelib")) / "nvidia/cu13/bin"
NO_SPILLS = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads"


def _run(tool: str, *arguments: str | Path) -> subprocess.CompletedProcess[str]:
    done = subprocess.run([TOOLS / tool, *arguments], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise CommandError(f"{tool} exited with status {done.returncode}: {done.stderr}")
    return done


def modules_of(text: str, kind: str) -> list[str]:
    """The kernels of one kind in what `meshattn-compile --emit=ptx` prints."""
    return [m for m in re.split(r"(?m)^(?=\.version)", text) if f".entry {kind}_" in m]


def compile_modules(
    program: object, target: str, kind: str, tuning: Mapping[str, int] | None = None
) -> list[str]:
    """The PTX of a program's "forward" or "backward" kernels. `program` prints as IR."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "program.mlir")
        source.write_text(str(program))
        entry = {"target": target, "kernel": f"{kind}_*", "tuning": tuning or {}}
        options = [f"--target={target}", tuning_option(Path(folder, "tuning.json"), entry)]
        options += ["--grad"] if kind == "backward" else []
        text = Commands(BUILD / "bin").call("meshattn-compile", source, "--emit=ptx", *options)
    return modules_of(text, kind)


@dataclass(frozen=True)
class Instruction:
    opcode: str
    """With its modifiers."""
    text: str
    successors: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]


@dataclass(frozen=True)
class Assembly:
    report: str
    binary: bytes

    @cached_property
    def instructions(self) -> list[Instruction]:
        with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
            file.write(self.binary)
            return parse(_run("nvdisasm", "-c", file.name).stdout)

    @property
    def spills(self) -> bool:
        return NO_SPILLS not in self.report

    @property
    def registers(self) -> int:
        """What each thread starts with."""
        [count] = re.findall(r"Used (\d+) registers", self.report)
        return int(count)

    @property
    def names(self) -> set[str]:
        return {instruction.name for instruction in self.instructions}

    @property
    def complaints(self) -> list[str]:
        """ptxas succeeds even where it has serialised a wgmma or ignored a setmaxnreg."""
        return re.findall(r".*\bC75\d\d\b.*", self.report)

    @property
    def doubts_convergence(self) -> bool:
        """Whether ptxas tests for lanes that have strayed, and has a slow path for them."""
        return any(each.opcode.startswith("BRA.DIV") for each in self.instructions)

    def shortest_loop(self, name: str, least: int = 1) -> list[Instruction]:
        """The fewest instructions that lead from one called `name` back to itself, as they run.

        That is a turn of the innermost loop in which no wait repeats and all optional work is
        skipped. It starts from the lowest address, and has at `least` so many of that name.
        """
        cycle = self._shortest_cycle(name, least)
        first = cycle.index(min(cycle))
        return [self.instructions[index] for index in cycle[first:] + cycle[:first]]

    def detours(self, name: str) -> list[list[Instruction]]:
        """The optional work of `shortest_loop`: from each branch not taken, the way back."""
        cycle = set(self._shortest_cycle(name, 1))
        sides = {x for index in cycle for x in self.instructions[index].successors} - cycle
        ways = (self._way(side, cycle) for side in sorted(sides))
        return [[self.instructions[index] for index in way] for way in ways if way]

    def _shortest_cycle(self, name: str, least: int) -> list[int]:
        starts = [i for i, each in enumerate(self.instructions) if each.name == name]
        cycles = (self._way(start, {start}) for start in starts)
        return min((x for x in cycles if len(set(starts).intersection(x)) >= least), key=len)

    def _way(self, start: int, ends: Container[int]) -> list[int]:
        """The fewest instructions from `start` on that lead to one of `ends`, or none."""
        before = {start: start}
        queue = deque([start])
        while queue:
            index = queue.popleft()
            for successor in self.instructions[index].successors:
                if successor in ends:
                    way = [index]
                    while way[-1] != start:
                        way.append(before[way[-1]])
                    return way[::-1]
                if successor not in before:
                    before[successor] = index
                    queue.append(successor)
        return []


def parse(listing: str) -> list[Instruction]:
    """Reads the output of nvdisasm."""
    texts: list[str] = []
    labels: dict[str, int] = {}
    for line in listing.splitlines():
        if label := re.fullmatch(r"(\S+):", line):
            labels[label[1]] = len(texts)
        elif code := re.match(r"\s+/\*[0-9a-f]+\*/\s+(.*?)\s*;", line):
            texts.append(code[1])

    instructions = []
    for index, text in enumerate(texts):
        opcode = text.split()[text.startswith("@")]
        # A branch's condition is a guard, or an operand before its target.
        leaves = opcode.startswith(("BRA", "EXIT", "RET")) and not re.search("^@|,", text)
        successors = [] if leaves or index + 1 == len(texts) else [index + 1]
        if opcode.startswith("BRA"):
            successors += [labels[target] for target in re.findall(r"`\((.*?)\)", text)]
        instructions.append(Instruction(opcode, text, tuple(successors)))
    return instructions


def assemble(ptx: str, architecture: str = "sm_90a") -> Assembly:
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        report = _run("ptxas", "-v", f"-arch={architecture}", source, "-o", binary).stderr
        return Assembly(report, binary.read_bytes())


def assemble_hopper(ptx: str) -> Assembly:
    """Asserts what a kernel with a producer and consumer warpgroups needs of ptxas to run."""
    assembly = assemble(ptx)
    assert {"HGMMA", "UTMALDG"} <= assembly.names and "HMMA" not in assembly.names
    if shares := dict(re.findall(r"setmaxnreg\.(inc|dec)\S* (\d+)", ptx)):
        # A consumer would wait for ever for registers that its block was never given.
        [threads] = re.findall(r"\.(?:max|req)ntid (\d+)", ptx)
        groups = int(threads) // 128
        wanted = int(shares["dec"]) + (groups - 1) * int(shares["inc"])
        assert "USETMAXREG" in assembly.names
        assert wanted <= groups * assembly.registers, assembly.report
    return assembly


def assemble_hopper_cleanly(ptx: str) -> Assembly:
    """Also asserts what it needs to be fast."""
    assembly = assemble_hopper(ptx)
    assert not assembly.spills, assembly.report
    assert not assembly.complaints, assembly.report
    assert not assembly.doubts_convergence
    return assembly
