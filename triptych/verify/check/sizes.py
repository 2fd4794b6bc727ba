"""How far one difference moves the output, on the batch that docs/traps.md measures with."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from triptych.models.running.batches import random_batch
from triptych.verify.agreement import relative_error
from triptych.verify.check.faults.fault import Variant
from triptych.verify.check.forward import Impossible, Run
from triptych.verify.check.probes import Probe
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.weights import Weights

ROWS, LENGTH = 4, 8


class UsualBatch:
    """Four short, right-padded rows."""

    def __init__(self, config: TransformerConfig, weights: Weights) -> None:
        length = min(LENGTH, config.max_len)
        arguments = random_batch(config, ROWS, length, length).arguments
        sides: dict[Stack, str] = {"encoder": "src", "decoder": "tgt"}
        ids = {stack: arguments[sides[stack]] for stack in config.stacks}
        self.probe = Probe("right-padded rows", config, weights, ids)
        self.output = Run({}, self.probe, np.float64).output()

    def error_of(self, output: np.ndarray) -> float:
        return relative_error(output[self.probe.real], self.output[self.probe.real])

    def size(self, difference: Variant) -> float | None:
        try:
            return self.error_of(Run(difference, self.probe, np.float64).output())
        except Impossible:
            return None

    def size_of_stale(self, names: Iterable[str]) -> float:
        """Tensors that were never loaded hold some other random start."""
        random, weights = np.random.default_rng(0), self.probe.weights
        stale = {n: random.permutation(weights[n].ravel()).reshape(weights[n].shape) for n in names}
        return self.error_of(Run({}, replace(self.probe, weights=weights | stale)).output())
