"""`triptych compare --gradients` and `--steps`."""

import math
from contextlib import contextmanager

import numpy as np
import pytest

from tests.configs import COVERING
from tests.support import TINY, run_cli
from triptych import compare
from triptych.models.running.batches import random_batch
from triptych.training.steps import trainer_class
from triptych.verify.compare import gradients, lockstep
from triptych.verify.compare.objective import Problem
from triptych_specs.weights import init_weights

SHALLOW = {"num_encoder_layers": 1, "num_decoder_layers": 1}
CONFIG = TINY.replace(**SHALLOW)
ARGUMENTS = ["compare", "tiny", *(f"--set={key}={value}" for key, value in SHALLOW.items())]
WEIGHT = "decoder.layers.0.cross_attention.query.weight"


def compare_gradients(config, dtype, weights=None):
    weights = weights or init_weights(config, dtype="float64")
    batch = random_batch(config, 3, 7, 5)
    return gradients.compare_gradients(Problem(config, weights, batch), dtype)


@pytest.fixture
def spoil(monkeypatch):
    """PyTorch plays both parts, and `change(impl, dtype, result)` alters what a method returns."""

    def install(method, change):
        @contextmanager
        def spoiled_class(impl, dtype, device):
            def make(*arguments, **keywords):
                trainer = make_trainer(*arguments, **keywords)
                original = getattr(trainer, method)
                setattr(trainer, method, lambda *given: change(impl, dtype, original(*given)))
                return trainer

            with trainer_class("torch", dtype, device) as make_trainer:
                yield make

        monkeypatch.setattr(gradients, "trainer_class", spoiled_class)
        monkeypatch.setattr(lockstep, "trainer_class", spoiled_class)

    return install


def scaling(factor, when):
    def change(impl, dtype, result):
        if when(impl, dtype):
            result[1][WEIGHT] *= factor
        return result

    return change


def test_gradients_and_a_hundred_steps_agree_with_tied_tables_and_padding():
    tied = ["--set=tie_embeddings=all", "--set=tgt_vocab_size=37"]
    run = run_cli(*ARGUMENTS, *tied, "--gradients", "--steps=100", "--dtype=float64", "--json")
    assert run.status == 0
    found, steps = run.json["gradients"], run.json["steps"]
    config = CONFIG.replace(tie_embeddings="all", tgt_vocab_size=37)
    assert found["errors"].keys() == init_weights(config).keys()
    assert 0 < found["error"] < 1e-10
    assert max(found["slope_errors"].values()) < 1e-6

    in_torch, in_flax = steps["losses"]["torch"], steps["losses"]["flax"]
    assert in_flax == pytest.approx(in_torch, abs=1e-8)
    assert (len(in_torch), max(steps["learning_rates"])) == (100, 1e-3)
    assert in_torch[0] == pytest.approx(found["losses"]["numpy"], abs=1e-11)
    assert in_torch[96] < in_torch[0] - 0.5, "the same batch, once it has been learned from"


@pytest.mark.parametrize(
    "changes",
    [
        {"num_decoder_layers": 0, "positions": "learned", "type_vocab_size": 2},
        {"num_encoder_layers": 0, "tgt_pad_id": None, "norm_first": True, "output_bias": False},
    ],
    ids=["encoder alone", "decoder alone"],
)
def test_one_stack_agrees_too_in_float32(changes):
    result = compare_gradients(CONFIG.replace(**changes), "float32")
    assert (result.problem, result.dtype) == (None, "float32")


@pytest.mark.parametrize("factor", [1.01, math.nan])
def test_a_wrong_gradient_is_named_and_so_is_the_framework(spoil, factor):
    spoil("gradients", scaling(factor, lambda impl, _: impl == "flax"))
    problem = compare_gradients(CONFIG, "float64").problem
    assert problem == f"The gradients differ, most at {WEIGHT}. Finite differences contradict Flax."


def test_finite_differences_catch_a_mistake_that_both_frameworks_make(spoil):
    spoil("gradients", scaling(1.01, lambda *_: True))
    result = compare_gradients(CONFIG, "float64")
    assert (result.error, result.problem) == (0, "Finite differences contradict PyTorch and Flax.")


def test_float64_decides_only_when_a_relu_is_on_its_kink(spoil):
    spoil("gradients", scaling(1.05, lambda *who: who == ("flax", "float32")))
    assert not compare_gradients(CONFIG, "float32").ok
    assert not compare_gradients(CONFIG.replace(num_experts=3), "float32").ok

    weights = init_weights(CONFIG, dtype="float64")
    for part in ("weight", "bias"):
        weights[f"encoder.layers.0.feed_forward.hidden.{part}"][..., 0] = 0
    weights["encoder.layers.0.feed_forward.hidden.bias"][0] = -1e-8
    result = compare_gradients(CONFIG, "float32", weights)
    assert (result.ok, result.dtype) == (True, "float64")
    assert result.float32_error > 1e-4


def test_losses_that_part_give_exit_status_1_and_the_step(spoil):
    errors = iter([0, 0, 2e-8, np.nan])
    spoil("step", lambda impl, _, loss: loss + next(errors) if impl == "flax" else loss)
    tied = ["--set=tie_embeddings=all", "--set=tgt_vocab_size=37"]
    run = run_cli(*ARGUMENTS, *tied, "--dtype=float64", "--gradients", "--steps=4")
    assert run.status == 1
    for words in ("All three agree", "weights agree", "losses part at step 3", "not finite"):
        assert words in run.out


@pytest.mark.parametrize("argument", ["--steps=0", "--learning-rate=0", "--learning-rate=nan"])
def test_bad_settings_are_refused(argument):
    run_cli(*ARGUMENTS, argument).assert_refused(argument[2:].partition("=")[0].replace("-", "_"))


@pytest.mark.slow
@pytest.mark.parametrize("config", [config for config, _ in COVERING])
def test_gradients_and_steps_agree_for_every_modern_part(config):
    result = compare(config, batch_size=3, src_len=7, tgt_len=5, gradients=True, steps=5)
    assert result.ok, str(result)
