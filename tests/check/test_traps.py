"""docs/traps.md tells the truth."""

import inspect
import re
from typing import get_args

import numpy as np
import pytest
import torch
from flax import nnx

import impl_numpy
from benchmarks import faulty_llamas
from benchmarks.faulty_ports import FAULTS, Faulty, port
from tests.support import ROOT, TINY
from triptych import check, init_weights
from triptych.models.running.batches import random_batch
from triptych.verify.agreement import relative_error
from triptych.verify.check.result import CauseId

GUIDE = (ROOT / "docs" / "traps.md").read_text(encoding="utf-8")
TRAPS = re.findall(r"^\| ([^|]+) \| `([a-z-]+)` \| ([\d.e-]+|none) \|", GUIDE, re.MULTILINE)
CAUSES = FAULTS | {fault: cause for fault, (cause, _) in faulty_llamas.FAULTS.items()}


def size(fault):
    if fault in faulty_llamas.FAULTS:
        config = faulty_llamas.config_for(fault)
        ids = random_batch(config, 4, 8, 8, padded=False).arguments["tgt"]
        weights = init_weights(config, dtype="float64")
        reference = impl_numpy.Transformer.from_weights(config, weights)(tgt=ids)
        return relative_error(faulty_llamas.port(fault)(config, weights, None, ids), reference)
    config = TINY.replace(activation="gelu") if fault == "tanh GELU for erf" else TINY
    batch, weights = random_batch(config, 4, 8, 8), init_weights(config, dtype="float64")
    reference = impl_numpy.Transformer.from_weights(config, weights)
    faulty = Faulty(config, weights, [fault], seed=0)
    real = ~batch.tgt_padding
    output = faulty.run(**batch.arguments)["output"]
    return relative_error(output[real], reference(**batch.arguments)[real])


def test_every_cause_has_a_trap():
    assert {cause for _, cause, _ in TRAPS} == set(get_args(CauseId))


@pytest.mark.parametrize(("fault", "cause", "stated"), [x for x in TRAPS if x[2] != "none"])
def test_each_trap_has_the_stated_size(fault, cause, stated):
    assert CAUSES[fault] == cause
    assert size(fault) == pytest.approx(float(stated), rel=0.1, abs=5e-7)


def test_a_check_reports_the_size_that_the_guide_does():
    (cause,) = check(port("unscaled tokens")).causes
    assert cause.size == pytest.approx(size("unscaled tokens"), rel=1e-4)


def test_the_frameworks_have_the_stated_defaults():
    def default(function, name):
        return inspect.signature(function).parameters[name].default

    assert default(torch.nn.LayerNorm, "eps") == 1e-5
    assert default(nnx.LayerNorm.__init__, "epsilon") == 1e-6
    assert default(torch.nn.GELU, "approximate") == "none"
    assert default(nnx.gelu, "approximate") is True
    assert default(torch.nn.Transformer, "batch_first") is False
    assert torch.tensor([0.0, 2.0]).var() == 2 * np.var([0.0, 2.0])
