"""The right line, the usual causes, and whether a difference is rounding."""

import numpy as np
import pytest
import torch

from tests.diff.small_llama import IDS, llama
from triptych import capture, diff

X = np.random.default_rng(0).standard_normal((2, 12, 32), np.float32)
WEIGHTS = torch.randn(4, 32, 32, generator=torch.Generator().manual_seed(0)) / 32**0.5


@pytest.fixture(scope="module")
def original():
    return capture(llama(), IDS)


@pytest.mark.parametrize(
    ("slip", "cause", "line"),
    [
        ({"neighbours": True}, "rotary pairs", "a * cos"),
        ({"base": 1000.0}, "rotary base", "a * cos"),
        ({"speed": 0.5}, "rotary angles", "a * cos"),
        ({"tiled": "k"}, "tiled heads", "q @ k"),
        ({"tiled": "v"}, "tiled heads", "@ v"),
        ({"gain": 1.1}, "factor", "np.tanh"),
    ],
)
def test_the_usual_slips_are_told_apart(original, slip, cause, line):
    result = diff(original, llama(**slip))
    assert "a bug, not rounding" in result.verdict
    assert result.patterns[0].kind == cause and line in result.first.port.source


def test_spare_slots_in_a_cache_are_not_blamed_for_a_later_slip():
    def heads(x):
        return ((x @ w).view(2, 12, 4, 8).transpose(1, 2) for w in WEIGHTS[:3])

    def fused(x):
        return torch.nn.functional.scaled_dot_product_attention(*heads(x), is_causal=True)

    def port(x):
        q, *cached = heads(x)
        keys, values = (torch.nn.functional.pad(t, (0, 0, 0, 4)) for t in cached)
        scores = (q @ keys.mT * 8**-0.5).masked_fill(torch.ones(12, 16).triu(1).bool(), -1e30)
        return scores.softmax(1) @ values

    assert "softmax(1)" in diff(fused, port, X, frameworks="torch").first.port.source


def routed(dtype, nudge=0.0, gain=1.0):
    """Each token picks 2 of 32 experts, and later tokens average over the earlier ones."""
    router, table, mixing = (w.to(dtype) for w in WEIGHTS[:3])
    lift = (torch.arange(32) == 7) * nudge

    def forward(x):
        x = x.to(dtype)
        for _ in range(2):
            votes = x @ router + lift.to(dtype)
            x = x + 4 * table[votes.topk(2).indices].sum(-2)
            x = x + gain * (x.cumsum(1) / 12) @ mixing
        return x

    return forward


def test_a_routers_near_tie_is_rounding_and_a_bias_that_flips_it_is_not():
    x, router = X.copy(), WEIGHTS[0].numpy()
    votes = x[0, 3] @ router
    rival = next(e for e in np.argsort(-votes)[1:] if e != 7)
    direction = np.linalg.pinv(router.astype(float))[7]
    x[0, 3] += (votes[rival] - votes[7] - 2e-7) * direction
    original = routed(torch.float32, -5e-7)
    result = diff(original, routed(torch.float32, 1e-6), x)
    assert result.ok and result.near_ties and result.tolerance < 1e-4
    assert "rounding" in result.verdict and "near tie" in result.verdict
    assert not diff(original, routed(torch.float32, 0.5), x).ok
    assert not diff(original, routed(torch.float32, 1e-6, gain=1.001), x).ok


def test_flips_in_bfloat16_are_rounding_and_do_not_widen_its_tolerance():
    x = np.random.default_rng(1).standard_normal((8, 12, 32), np.float32)
    result = diff(routed(torch.float32), routed(torch.bfloat16), x)
    assert result.ok and result.near_ties and result.tolerance < 0.06
    assert "a bug" in diff(routed(torch.float32), routed(torch.bfloat16, gain=1.3), x).verdict
