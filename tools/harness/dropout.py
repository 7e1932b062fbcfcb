"""Which weights dropout keeps: a function of the seed and of each pair's global indices."""

import numpy as np

from harness.floats import Array

Words = tuple[Array, Array]

_ROUNDS = 13
_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
_KEY_PARITY = np.uint32(0x1BD11BDA)


def threefry(key: Words, counter: Words) -> Words:
    """Threefry-2x32, on arrays of uint32 that broadcast together."""
    schedule = (*key, key[0] ^ key[1] ^ _KEY_PARITY)
    x, y = counter[0] + key[0], counter[1] + key[1]
    for number in range(_ROUNDS):
        rotation = _ROTATIONS[number % 8]
        x = x + y
        y = ((y << rotation) | (y >> (32 - rotation))) ^ x
        if number % 4 == 3:
            injection = number // 4 + 1
            x, y = x + schedule[injection % 3], y + schedule[(injection + 1) % 3] + injection
    return x, y


def factors(rate: float, seed: int, batch: Array, head: Array, query: Array, key: Array) -> Array:
    """0 for a weight that is dropped, and 1 / (1 - rate) for the others."""
    rate = float(np.float32(rate))
    low, high = np.array([[seed % 2**32], [seed >> 32]], np.uint32)
    b, h, i, j = (index.astype(np.uint32) for index in (batch, head, query, key))
    bits, _ = threefry(threefry((low, high), (b, h)), (i, j))
    return np.where(bits < int(rate * 2**32), 0, 1 / (1 - rate))
