"""Causal grouped-query attention on eight devices: the batch over two, the tokens over four."""

import numpy as np

import meshattn as ma

random = np.random.default_rng(0)
q = random.standard_normal((2, 1000, 8, 64), dtype=np.float32)
k, v = random.standard_normal((2, 2, 1000, 2, 64), dtype=np.float32)

mesh = ma.Mesh(dp=2, cp=4)
spec = ("dp", "cp", None, None)
print(ma.plan(q, k, v, mesh=mesh, q_spec=spec, causal=True))

out = ma.attention(q, k, v, mesh=mesh, q_spec=spec, causal=True)
difference = np.abs(out - ma.attention(q, k, v, causal=True)).max()
print(f"output {out.shape}; largest difference from one device: {difference:.1e}")
assert difference < 1e-5
