"""Fuzzes the parsers with libFuzzer, under AddressSanitizer and UndefinedBehaviorSanitizer."""

import argparse
import subprocess
from pathlib import Path

from devtool.build import build
from devtool.environment import BUILD, ROOT, announce

INPUTS = ROOT / "test" / "fuzz" / "Inputs"
TARGETS = sorted(folder.name for folder in INPUTS.iterdir())


def command(target: str, findings: Path) -> list[str | Path]:
    """Starts a fuzzer's command line. An input that fails is saved in `findings`."""
    return [BUILD / "fuzz" / "bin" / target, "-timeout=20", f"-artifact_prefix={findings}/"]


def inputs(target: str, kind: str, scratch: Path) -> list[Path]:
    """A target's "seeds" or "regressions". An artifact kept as JSON is encoded into `scratch`."""
    files = []
    for file in sorted((INPUTS / target / kind).glob("*")):
        if file.suffix == ".json":
            schema = ROOT / "runtime" / "format" / "artifact.fbs"
            # A field that is left out has no bytes to mutate.
            flatc = ["flatc", "--binary", "--force-defaults", "-o", str(scratch)]
            subprocess.run([*flatc, schema, file], check=True)
            files.append(scratch / f"{file.stem}.bin")
        else:
            files.append(file)
    return files


def _fuzz(target: str, seconds: int) -> bool:
    folder = BUILD / "fuzz" / target
    corpus = folder / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for file in inputs(target, "seeds", folder) + inputs(target, "regressions", folder):
        (corpus / file.name).write_bytes(file.read_bytes())
    announce(f"fuzzing {target} for {seconds} s")
    options = [f"-max_total_time={seconds}", f"-dict={INPUTS / target / 'dictionary'}"]
    quiet = ["-verbosity=0", "-print_funcs=0", "-print_final_stats=1"]
    return subprocess.call([*command(target, folder), *options, *quiet, corpus]) == 0


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", choices=TARGETS, help="(default: each in turn)")
    parser.add_argument("--seconds", type=int, default=60, help="for each target (default: 60)")
    options = parser.parse_args(arguments)
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")

    targets = [options.target] if options.target else TARGETS
    build(*(f"fuzz-{target}" for target in targets))
    failed = [target for target in targets if not _fuzz(target, options.seconds)]
    for target in failed:
        kept = (INPUTS / target / "regressions").relative_to(ROOT)
        print(f"FAILED {target}: fix the fault, and keep the input named above in {kept}")
    print(f"fuzzers: {len(targets) - len(failed)} passed, {len(failed)} failed")
    return 1 if failed else 0
