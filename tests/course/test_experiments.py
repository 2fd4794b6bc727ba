"""Each experiment shows the effect that its sentence claims."""

import json
import re

import numpy as np
import pytest
from pytest import approx

from triptych.course.experiments import EXPERIMENTS, run_experiment
from triptych.page.concepts import CONCEPTS


def zero(values):
    return np.abs(values).max() < 1e-9


def rises(values):
    return (np.diff(values) > 0).all()


def flat(values, within=0.1):
    return np.ptp(values) < within * np.abs(values).max()


# Each is given the table's columns after the first.
EFFECTS = {
    "masks": lambda masked, bare: zero(masked[:3]) and min(*masked[3:], *bare) > 0.1,
    "positions": lambda gaps: zero(gaps[0]) and min(gaps[1:]) > 0.1,
    "attention": lambda scaled, bare: max(scaled) < 0.2 and rises(bare) and bare[-1] > 0.85,
    "feed-forward": lambda missed: missed[0] > 0.99 and max(missed[1:]) < 0.05,
    "norms": lambda normed, bare: flat(normed) and rises(bare) and bare[-1] > 100,
    "layers": lambda summed, bare: min(summed) > 0.5 and bare[2] < 0.05,
    "model": lambda source, target: zero(target[:3]) and min(*source, *target[3:]) > 0.1,
    "counting": lambda counts: counts[0] == counts[1] == 3_152_384 < counts[2] < counts[3],
    "cache": lambda cached, anew: (cached, anew) == ([4, 16, 64], [10, 136, 64 * 65 / 2]),
    "training-step": lambda plain, smooth: plain[-1] > 0.99 and 0.9 < smooth[-1] <= 0.901,
    "rms-norm": lambda layer, rms: zero([*layer, rms[0]]) and rms[1] > 0.5,
    "rotary": lambda scores: flat(scores[:3], 1e-9) and not flat(scores[2:4]),
    "long-context": lambda new, steps: new == [11, 0, 0, 0] and steps == [1, 0.25, 1, 1],
    "no-positions": lambda gaps: zero(gaps[0]) and min(gaps[1:]) > 0.1,
    "relative-bias": lambda biases: biases[0] == 16 > max(biases[1:]) and biases[-1] == 1,
    "gated-feed-forward": lambda plain, gated, held: (
        [plain[2] / plain[1], gated[2] / gated[1]] == approx([10, 100], 0.05) and max(held) < 7 * 8
    ),
    "experts": lambda none, loss, bias: max(none) > 10 * min(none) and flat(loss + bias, 0.2),
    "routing": lambda visits: visits[0] > 4 >= visits[1] > 2 >= visits[2],
    "shared-expert": lambda changed: 0 < min(changed) <= max(changed[:2]) < changed[2] == 32,
    "sandwich-norm": lambda before, both, after: flat(both) and flat(after) and before[2] > 50,
    "parallel-sublayers": lambda gaps: gaps[0] > 0.1 and gaps[1] == 0,
    "task-heads": lambda encoder, decoder: (encoder, decoder) == ([6] * 6, [1, 2, 3, 4, 5, 6]),
    "grouped-queries": lambda short, middle, long: (
        long[:4] == [4 * n for n in (256 * 2 * 64, 256 * 2 * 16, 256 * (16 + 4), 32 * 2 * 64)]
        and (middle[3], short[4]) == (long[3], long[4])
    ),
    "delta-rule": lambda first, last: rises(first[::-1]) and last == approx([1] * 4),
    "short-convolution": lambda gaps: np.flatnonzero(gaps).tolist() == [1, 2, 3, 4],
    "qk-norm": lambda free, normed, capped: (
        flat(normed) and free[2] == approx(100 * free[0]) and 49 < capped[2] <= 50 < free[2]
    ),
    "output-gate": lambda sizes: sizes[2] < sizes[0] / 100,
    "sinks": lambda plain, sunk: plain == approx([1] * 4) and sunk[0] > 0.99 > 0.01 > sunk[-1],
}


@pytest.mark.parametrize("concept", EXPERIMENTS)
def test_an_experiment_shows_its_effect(concept):
    finding = run_experiment(concept)
    effect = EFFECTS[EXPERIMENTS[concept].__name__.replace("_", "-")]  # some serve several
    assert effect(*list(finding.columns.values())[1:]), finding
    assert "?" in finding.question and re.search(r"\d", finding.sentence)
    assert json.loads(json.dumps(finding.to_dict()))["columns"] == finding.columns
    assert all(cell in str(finding) for row in finding.cells for cell in row)


def test_the_cache_changes_no_logit():
    assert run_experiment("cache").sentence.endswith("differ by 0.000000.")


def test_every_lesson_has_an_experiment():
    assert CONCEPTS.keys() == EXPERIMENTS.keys()
