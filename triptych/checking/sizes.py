"""How far one difference moves the output, on the batch that docs/traps.md measures with."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from triptych.checking.knobs import Variant
from triptych.checking.probes import Probe
from triptych.checking.variant import Impossible, Run
from triptych.running.agreement import relative_error
from triptych.running.batches import random_batch
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.weights import Weights, init_weights

ROWS, LENGTH = 4, 8


def right_padded(config: TransformerConfig, weights: Weights) -> Probe:
    length = min(LENGTH, config.max_len)
    arguments = random_batch(config, ROWS, length, length).arguments
    sides: dict[Stack, str] = {"encoder": "src", "decoder": "tgt"}
    ids = {stack: arguments[sides[stack]] for stack in config.stacks}
    return Probe("right-padded rows", config, weights, ids)


def size_of(config: TransformerConfig, weights: Weights, difference: Variant) -> float | None:
    probe = right_padded(config, weights)
    try:
        return _distance(Run(config, difference, probe, np.float64), probe)
    except Impossible:
        return None


def size_of_stale(
    config: TransformerConfig, weights: Weights, names: Iterable[str], seed: int
) -> float:
    """Tensors that were never loaded hold some other random start."""
    probe, other = right_padded(config, weights), init_weights(config, seed + 1)
    stale = replace(probe, weights=weights | {name: other[name] for name in names})
    return _distance(Run(config, {}, stale, np.float64), probe)


def _distance(run: Run, probe: Probe) -> float:
    reference = Run(probe.config, {}, probe, np.float64).output()
    return relative_error(run.output()[probe.real], reference[probe.real])
