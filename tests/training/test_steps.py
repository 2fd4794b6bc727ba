"""The training steps, against PyTorch's own loss and optimiser on one sentence pair at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import impl_torch
from tests.configs import COVERING, for_each_implementation
from tests.support import TINY
from triptych.training.dropout import dropout_noise, dropout_offsets
from triptych.training.packing import Packer, assemble
from triptych.training.recipe import Recipe
from triptych.training.state import TrainingState
from triptych.training.steps import TRAINABLE, trainer_class
from triptych_specs.training import StepSettings
from triptych_specs.weights import init_weights

CONFIG = TINY.replace(num_encoder_layers=1, num_decoder_layers=1, dropout=0.0)
WEIGHTS = init_weights(CONFIG, dtype="float64")
SETTINGS = StepSettings(label_smoothing=0.2, beta1=0.8, beta2=0.9, epsilon=1e-6, weight_decay=0.3)
SOURCES = [[3, 4, 5, 2], [6, 2], [7, 8, 9, 10, 11, 2], [12, 13, 2], [14, 2]]
TARGETS = [[15, 2], [16, 17, 18, 2], [19, 20, 2], [21, 22, 23, 24, 25, 2], [26, 2]]
[BATCH] = Packer(SOURCES, TARGETS, batch_tokens=40, start_id=1).in_order()
RATES = [1e-2, 3e-3, 1e-3]


def plain_training(
    config=CONFIG, weights=WEIGHTS, sources=SOURCES, targets=TARGETS, clip_norm=None
):
    model = impl_torch.Transformer.from_weights(config, weights)
    groups = [{"params": [p], "weight_decay": 0.3 * (p.ndim == 2)} for p in model.parameters()]
    optimizer, losses = torch.optim.AdamW(groups, betas=(0.8, 0.9), eps=1e-6), []
    for rate in RATES:
        logits = [
            model(
                torch.tensor([source]) if config.has_encoder else None,
                torch.tensor([[1, *target[:-1]]]),
            )[0]
            for source, target in zip(sources, targets, strict=True)
        ]
        labels = torch.tensor(np.concatenate(targets))
        loss = F.cross_entropy(torch.cat(logits), labels, label_smoothing=0.2)
        optimizer.zero_grad()
        loss.backward()
        if clip_norm:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm) > clip_norm
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        losses.append(loss.item())
    return losses, model.to_weights()


@pytest.mark.parametrize(("clip_norm", "micro_batches"), [(None, 1), (0.1, 3)])
@pytest.mark.parametrize("impl", TRAINABLE)
def test_packed_and_tuned_steps_are_those_of_plain_training(impl, clip_norm, micro_batches):
    assert BATCH.tgt.sentences.max() > 1, "some row must be shared"
    assert not BATCH.tgt.sentences[-1].any(), "and one must be all padding"
    expected_losses, expected_weights = plain_training(clip_norm=clip_norm)
    settings = replace(SETTINGS, clip_norm=clip_norm, micro_batches=micro_batches)
    with trainer_class(impl, "float64") as make:
        trainer = make(CONFIG, TrainingState.start(WEIGHTS), settings)
        losses = [trainer.step(BATCH, rate) for rate in RATES]
        state = trainer.state()
    assert losses == pytest.approx(expected_losses, abs=1e-11)
    assert (state.step, trainer.compilations) == (3, {"torch": 0, "flax": 1}[impl])
    for name, expected in expected_weights.items():
        np.testing.assert_allclose(state.weights[name], expected, 0, 1e-10, err_msg=name)
    key_bias = "encoder.layers.0.self_attention.key.bias"
    assert np.array_equal(state.weights[key_bias], WEIGHTS[key_bias])


@for_each_implementation([case for case in COVERING if case[0].predicts_tokens], TRAINABLE)
def test_packed_steps_are_those_of_the_plain_call_for_any_config(impl, config, sizes):
    """The second loss holds the first step's gradients, key biases included, to PyTorch's own."""
    config = config.replace(src_pad_id=None, tgt_pad_id=None, dropout=0.0)
    if config.rotates_by_length:  # or a short sentence would turn otherwise alone than in a batch
        config = config.replace(rotary_original_len=1)
    weights = init_weights(config, dtype="float64")
    pairs = [[[token % 17 for token in row] for row in side] for side in (SOURCES, TARGETS)]
    [batch] = Packer(*pairs, batch_tokens=40, start_id=1).in_order()
    if "d" in config.mixer_pattern:  # a recurrence reads a row as one sequence
        batch = assemble([[pair] for pair in zip(*pairs, strict=True)], 6, 6, start_id=1)
    batch = batch if config.has_encoder else batch._replace(src=None)
    expected, _ = plain_training(config, weights, *pairs)
    with trainer_class(impl, "float64") as make:
        trainer = make(config, TrainingState.start(weights), SETTINGS)
        losses = [trainer.step(batch, rate) for rate in RATES]
    assert losses == pytest.approx(expected, abs=1e-10)


def test_dropout_acts_in_steps_alone_and_follows_seed_and_step():
    def first_loss(seed, step):
        start = TrainingState.start(WEIGHTS)
        state = TrainingState(WEIGHTS, start.first_moments, start.second_moments, step)
        with trainer_class("torch", "float64") as make:
            trainer = make(CONFIG.replace(dropout=0.3), state, StepSettings(seed=seed))
            return trainer.loss(BATCH), trainer.step(BATCH, 1e-3)

    without, within = zip(*(first_loss(*x) for x in [(0, 0), (0, 0), (1, 0), (0, 1)]), strict=True)
    assert len(set(without)) == 1
    assert within[0] == within[1]
    assert len({without[0], *within}) == 4


def test_dropout_masks_drop_at_the_rate_keep_the_mean_and_are_uncorrelated():
    size = 200_000
    noise = dropout_noise(0.25, seed=0, size=size)
    offsets = np.concatenate([dropout_offsets(CONFIG, 0, step) for step in range(2)])
    masks = np.stack([noise[offset : offset + size] for offset in offsets])
    assert len(masks) == 2 * 7  # two embeddings and five sublayers
    assert (masks == 0).mean(axis=1) == pytest.approx(0.25, abs=0.005)
    assert masks.mean(axis=1) == pytest.approx(1, abs=0.01)
    assert np.abs(np.corrcoef(masks) - np.eye(len(masks))).max() < 0.015


@pytest.mark.parametrize("step", [1, 3999, 4000, 4001, 100_000])
def test_the_default_schedule_is_equation_3_of_the_paper(step):
    expected = 512**-0.5 * min(step**-0.5, step * 4000**-1.5)
    assert Recipe().rate(step) == pytest.approx(expected, rel=2e-3)


def test_the_linear_schedule_rises_to_its_peak_and_falls_towards_zero():
    recipe = Recipe(schedule="linear", learning_rate=1.0, warmup_steps=2, steps=5)
    assert [recipe.rate(step) for step in range(1, 6)] == [0.5, 1, 0.75, 0.5, 0.25]
