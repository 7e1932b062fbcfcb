"""The cases of the wide benchmark: their names, a seeded draw of them, and two fixed grids."""

import itertools
import math
import random
import re
from typing import Any, NamedTuple

ATTENTION = "dense causal window documents mask bias alibi softcap function dropout wide listed"
CACHES = ("cache", "paged", "cache-int8", "paged-int8", "paged-fp8")
PRODUCTS, EXPERTS = ("product", "product-int8"), ("experts", "experts-int8")
NORMS = ("rms-norm", "layer-norm")
INTERFACES = {
    **dict.fromkeys(ATTENTION.split(), ("numpy", "torch", "jax", "jit", "c")),
    **dict.fromkeys(CACHES, ("numpy", "torch", "jit", "c")),
    **dict.fromkeys(PRODUCTS + EXPERTS + NORMS, ("jit", "c")),
    "cache-int8": ("numpy", "jit", "c"),
}
# The commonest calls come up more often.
FEATURES = [*INTERFACES, "dense", "causal", "product"]
TYPES = ("f32", "bf16", "f16")
# What a drawn case may ask of a peer that skips nothing.
MOST_FLOPS, MOST_ELEMENTS, MOST_SCORES = 8e9, 1 << 24, 1 << 24


class Case(NamedTuple):
    """docs/performance.md says what the letters of `sizes` stand for."""

    feature: str
    dtype: Any
    grad: bool
    interface: str
    sizes: dict[str, int]

    def __str__(self) -> str:
        sizes = "-".join(f"{letter}{size}" for letter, size in self.sizes.items())
        direction = "grad" if self.grad else "forward"
        return "/".join([self.feature, self.dtype, direction, self.interface, sizes])


def _has_gradients(feature: str) -> bool:
    return feature not in CACHES and not feature.endswith("int8")


def parse(name: str) -> Case:
    found = re.fullmatch(rf"(.+)/({'|'.join(TYPES)})/(forward|grad)/(.+)/((?:[a-z]\d+-?)+)", name)
    if not found or found[4] not in INTERFACES.get(found[1], ()):
        raise ValueError(f"{name} is not FEATURE/TYPE/PASS/INTERFACE/SIZES, with {INTERFACES}")
    sizes = {letter: int(size) for letter, size in re.findall(r"([a-z])(\d+)", found[5])}
    if set(sizes) != set(letters := _sizes(random.Random(0), found[1])):
        raise ValueError(f"{name} must have the sizes {', '.join(letters)}")
    if any(size < 1 for letter, size in sizes.items() if letter != "t"):
        raise ValueError(f"each size of {name} but t must be at least 1")
    if found[3] == "grad" and not _has_gradients(found[1]):
        raise ValueError(f"{found[1]} has no gradients")
    return Case(found[1], found[2], found[3] == "grad", found[4], sizes)


def _sizes(draws: random.Random, feature: str) -> dict[str, int]:
    def size(least: int, most: int) -> int:
        """Log-uniform. Half are rounded to a power of two, and the rest are as odd as they fall."""
        power = draws.uniform(math.log2(least), math.log2(most))
        return round(2.0 ** (round(power) if draws.random() < 0.5 else power))

    if feature in PRODUCTS:
        any_shape = size(1, 4096), size(16, 8192), size(16, 8192)
        few_rows = size(1, 64), size(512, 8192), size(512, 8192)
        deep = size(1, 128), size(4, 128), size(4096, 1 << 17)
        m, n, k = draws.choice([any_shape, any_shape, few_rows, deep])
        return {"m": m, "n": n, "k": k, "t": draws.randrange(2)}
    if feature in EXPERTS:
        sizes = {"m": size(1, 2048), "n": size(64, 2048), "f": size(64, 4096)}
        return sizes | {"e": size(4, 32), "k": draws.choice([1, 2, 2, 4])}
    if feature in NORMS:
        return {"m": size(1, 16384), "n": size(64, 8192)}

    tokens, short = size(2, 8192), size(2, 128)
    whole = [(size(1, 4), tokens, tokens)] * 2 + [(size(16, 512), short, short)]
    few = (size(1, 8), size(1, 64), size(256, 1 << 16))
    chunk = (size(1, 4), tokens, tokens + size(1, 4096))
    step = (size(1, 64), 1, size(16, 1 << 16))
    shapes = [step, step, few, chunk] if feature in CACHES else [*whole, few, chunk]
    b, q, k = draws.choice(whole if feature == "documents" else shapes)
    h, g = draws.choice([(1, 1), (size(2, 32), 1), (size(2, 16), 1), (size(1, 8), size(2, 16))])
    d = v = draws.choice([32, 40, 64, 64, 64, 80, 96, 128, 128, 128, 256])
    if feature == "wide":
        d, v = draws.choice([(192, 128), (320, 320), (512, 512), (576, 512)])
    sizes = {"b": b, "q": q, "k": k, "h": h, "g": g, "d": d, "v": v, "t": draws.randrange(2)}
    extra = {
        "window": draws.choice([16, 128, 1024]),
        "documents": min(k, size(2, 16)),
        "listed": min(k, draws.choice([16, 64, 512, 2048])),
        **dict.fromkeys(("paged", "paged-int8", "paged-fp8"), draws.choice([1, 16, 16, 64, 256])),
    }
    return sizes | ({"n": extra[feature]} if feature in extra else {})


def is_affordable(case: Case) -> bool:
    s, scores = case.sizes, 0
    if case.feature in PRODUCTS:
        flops, elements = 2 * s["m"] * s["n"] * s["k"], s["k"] * (s["m"] + s["n"]) + s["m"] * s["n"]
    elif case.feature in EXPERTS:
        flops, elements = 6 * s["m"] * s["k"] * s["n"] * s["f"], 3 * s["e"] * s["n"] * s["f"]
    elif case.feature in NORMS:
        flops, elements = 0, 4 * s["m"] * s["n"]
    else:
        scores = s["b"] * s["h"] * s["g"] * s["q"] * s["k"]
        flops = 2 * scores * (s["d"] + s["v"])
        elements = s["b"] * s["h"] * (s["g"] * s["q"] + s["k"]) * (s["d"] + s["v"])
    # Without instructions for f16, PyTorch is slow in it.
    work = (3 if case.grad else 1) * (4 if case.dtype == "f16" else 1) * flops
    copies = 2 if case.grad else 1
    return work <= MOST_FLOPS and copies * max(elements / MOST_ELEMENTS, scores / MOST_SCORES) <= 1


def draw(seed: int, count: int) -> list[Case]:
    """A larger count only adds cases."""
    cases, draws = [], random.Random(seed)
    for feature in itertools.islice(itertools.cycle(FEATURES), count):
        dtype, grad = draws.choices(TYPES, (2, 2, 1))[0], draws.random() < 0.4
        kind = feature, dtype, grad and _has_gradients(feature), draws.choice(INTERFACES[feature])
        while not is_affordable(case := Case(*kind, _sizes(draws, feature))):
            pass
        cases.append(case)
    return cases


def forward_grid(threads: int) -> list[Case]:
    # PyTorch gives each thread an equal run of rows, which under a causal mask is an equal share
    # of the work only if the threads divide the heads.
    return [
        parse(f"{mask}/{dtype}/forward/numpy/b1-q{n}-k{n}-h{heads}-g1-d{d}-v{d}-t0")
        for dtype, d, mask in itertools.product(TYPES[:2], (64, 128), ("dense", "causal"))
        for n in (1024, 2048, 4096, 8192, 16384)
        for heads in [threads * max(1, 4096 // n)]
    ]


def decode_grid() -> list[Case]:
    return [
        parse(f"{cache}{storage}/bf16/forward/{via}/b1-q1-k131072-h8-g4-d128-v128-t{t}{page}")
        for storage in ("", "-int8")
        for cache, via, page in (("cache", "numpy", ""), ("paged", "torch", "-n16"))
        for t in (0, 1)
    ]
