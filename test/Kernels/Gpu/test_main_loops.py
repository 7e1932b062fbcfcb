"""Hopper's main loops, beside FlashAttention-4's."""

import pytest

pytestmark = [pytest.mark.long, pytest.mark.parametrize("head_size", [64, 128])]


@pytest.mark.parametrize("kind", ["unmasked", "masked", "backward"])
def test_ours_has_fewer_instructions_for_each_score(kind, head_size):
    # It loads PyTorch and Triton.
    from bench import main_loop

    if kind == "backward":
        loops = main_loop.backward_loops(head_size, head_size)
    else:
        loops = main_loop.forward_loops(head_size, masked=kind == "masked")
    ours, peer = loops[main_loop.OURS], loops[main_loop.PEER]
    assert ours.total / ours.scores < peer.total / peer.scores
