"""Serves a small Mixtral-style model with random weights on four devices.

It prefills a prompt, decodes greedily, and compares the logits with those of one device.
`--layout` changes nothing but the mesh and the axis rules.
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import mixtral
import numpy as np
from mixtral import Config, Tree

import meshattn as ma


class Layout(NamedTuple):
    mesh: ma.Mesh | None
    # Both phases share the weights, so they share these rules.
    rules: dict[str, str]
    # The axes that split a prompt's tokens, and so the cache's.
    tokens: tuple[str, ...] = ()


LAYOUTS = {
    "tensor": Layout(ma.Mesh(tensor=4), dict.fromkeys(("heads", "mlp", "vocab"), "tensor")),
    "expert": Layout(ma.Mesh(expert=4), {"expert": "expert"}, ("expert",)),
    "context_expert": Layout(
        ma.Mesh(context=2, expert=2), {"expert": "expert"}, ("context", "expert")
    ),
}


class Server:
    """The caches and the two programs, for `batch` requests of up to `max_length` tokens."""

    def __init__(
        self,
        config: Config,
        layout: Layout,
        batch: int,
        max_length: int,
        quantize: str | None = None,
        page_size: int | None = None,
        **device: Any,
    ) -> None:
        sizes = batch, max_length, config.kv_heads, config.head_size
        spec = None, layout.tokens, layout.rules.get("heads"), None
        self.caches = [
            ma.KVCache(*sizes, config.dtype, quantize, page_size, layout.mesh, spec, **device)
            for _ in range(config.layers)
        ]
        self._names = config.names()
        self._options: dict[str, Any] = device | {"mesh": layout.mesh, "rules": layout.rules}
        specs = {"weights": self._names, "tokens": ("batch", "length")}
        # A prompt is striped as the cache is, so each device stores the keys that it computes. A
        # decode step has too few tokens to split.
        length = {"length": ma.striped(*layout.tokens)} if layout.tokens else {}
        options: dict[str, Any] = self._options | {"rules": layout.rules | length}
        self.prefill = ma.jit(mixtral.prefill, in_specs=specs, static="every_position", **options)
        self.decode = ma.jit(mixtral.decode, in_specs=specs, **self._options)

    def place(self, weights: Tree) -> Any:
        return ma.device_put(weights, self._names, **self._options)

    def generate(self, weights: Tree, prompt: Any, steps: int) -> Iterator[Any]:
        """The logits after the prompt, and after each of `steps` more tokens."""
        logits = np.asarray(self.prefill(weights, self.caches, prompt))
        yield logits
        for _ in range(steps):
            tokens = logits.argmax(-1).astype(np.int32)
            yield (logits := np.asarray(self.decode(weights, self.caches, tokens)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=LAYOUTS, default="context_expert")
    parser.add_argument("--prompt", type=int, default=2047, help="the tokens in the prompt")
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--int8", action="store_true", help="quantise the cache and the weights")
    parser.add_argument("--page-size", type=int)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--emulate", action="store_true", help="run a GPU target on the CPU")
    options = parser.parse_args()
    if (
        min(options.prompt, options.steps, 1 if options.page_size is None else options.page_size)
        < 1
    ):
        parser.error("--prompt, --steps and --page-size must be at least 1")

    config = Config()
    weights = config.random_weights()
    if options.int8:
        weights = mixtral.quantized(weights)
    prompt = np.random.default_rng(1).integers(config.vocabulary, size=(1, options.prompt))
    runs = []
    for label, layout in (
        (options.layout, LAYOUTS[options.layout]),
        ("one device", Layout(None, {})),
    ):
        server = Server(
            config,
            layout,
            batch=1,
            max_length=options.prompt + options.steps,
            quantize="int8" if options.int8 else None,
            page_size=options.page_size,
            target=options.target,
            emulate=options.emulate,
        )
        logits, times = [], []
        for each in server.generate(server.place(weights), prompt, options.steps):
            logits.append(each)
            times.append(time.perf_counter())
        print(f"{label}: {np.median(np.diff(times)) * 1e3:.2f} ms a step, and the tokens")
        print(*np.argmax(logits, -1).ravel())
        runs.append(np.array(logits))
    print(f"largest difference from one device: {abs(runs[0] - runs[1]).max():.1e}")


if __name__ == "__main__":
    main()
