"""Training in `triptych bench`: the peer must do the work that we do."""

import math

import pytest
import torch

from benchmarks import training as script
from tests.support import TINY, run_cli
from triptych.benchmarking import compiling
from triptych.benchmarking.models import Stored
from triptych.benchmarking.stock_training import StockTrainer
from triptych.benchmarking.training import training_workload
from triptych.models.running.batches import random_batch
from triptych.models.sources import resolve
from triptych.training.recipe import make_recipe
from triptych.training.state import TrainingState
from triptych.training.trainers.in_torch import TorchTrainer
from triptych.verify.compare.objective import with_labels
from triptych_specs.training import StepSettings
from triptych_specs.weights import init_weights

pytestmark = pytest.mark.filterwarnings("ignore:enable_nested_tensor")


@pytest.mark.parametrize(
    "changes",
    [
        {"tie_embeddings": "decoder"},
        {"norm_first": True, "final_norm": True, "activation": "silu", "attention_bias": False},
        {"tie_embeddings": "inputs", "tgt_vocab_size": 37, "positions": "none", "norm_bias": False},
        {"num_encoder_layers": 0, "feed_forward_bias": False},
        {"num_decoder_layers": 0, "type_vocab_size": 2},
    ],
    ids=str,
)
def test_without_dropout_the_stock_peer_takes_our_steps(changes):
    config = TINY.replace(dropout=0.0, **changes)
    weights, batch = init_weights(config, dtype="float64"), random_batch(config, 3, 7, 5)
    ours = TorchTrainer(config, TrainingState.start(weights), StepSettings())
    stock = StockTrainer(config, weights, StepSettings(), "cpu")
    for _ in range(3):
        losses = [trainer.step(with_labels(config, batch), 1e-3) for trainer in (ours, stock)]
        assert losses[0] == pytest.approx(losses[1], abs=1e-9)


def test_a_layer_that_is_made_ready_to_compile_takes_the_same_steps(monkeypatch):
    monkeypatch.setattr(compiling, "torch_compiled", lambda function, _: function)
    start, batch = init_weights(TINY), with_labels(TINY, random_batch(TINY, 3, 7, 5))
    plain, ready = (TorchTrainer(TINY, TrainingState.start(start), StepSettings()) for _ in "ab")
    compiling.compile_training(ready.layers(), None)
    for _ in range(2):
        assert ready.step(batch, 1e-3) == plain.step(batch, 1e-3) != plain.loss(batch)


def test_the_stock_peer_has_dropout_only_where_the_paper_has_it():
    modules = list(StockTrainer(TINY, init_weights(TINY), StepSettings(), "cpu").modules())
    rates = [x.p for x in modules if isinstance(x, torch.nn.Dropout)]
    rates += [x.dropout for x in modules if isinstance(x, torch.nn.MultiheadAttention)]
    assert [rate for rate in rates if rate] == [0.1] * (2 + 2 * 2 + 3 * 3)


def test_packed_and_padded_batches_of_the_benchmark_hold_the_same_sentences(tmp_path):
    sizes = {"d_model": 8, "d_ff": 8, "vocab_size": 300, "batch_tokens": 200}
    recipe = make_recipe("multi30k-2017", None, sizes)
    model = Stored.of(resolve(recipe.config()), tmp_path)
    task = script.training_task(model, recipe, count=2)
    workload = training_workload("", task)
    assert workload.race.tokens == sum(batch.num_tokens for batch in task.packed)

    trainer = TorchTrainer(
        model.config, TrainingState.start(init_weights(model.config)), StepSettings()
    )
    labels = [batch.num_labels for batch in task.packed]
    loss = sum(trainer.loss(b) * n for b, n in zip(task.packed, labels, strict=True)) / sum(labels)
    assert (
        workload.error((loss, 1.0)) < workload.race.tolerance < workload.error((loss + 0.01, 1.0))
    )
    assert workload.error((loss, loss)) > workload.race.tolerance  # it learned nothing
    assert workload.error((loss, math.nan)) == math.inf


@pytest.mark.slow
def test_bench_reports_training_tokens_a_second():
    sizes = ["--batch-size=2", "--src-len=7", "--tgt-len=5", "--rounds=1"]
    run = run_cli("bench", "tiny", "--train", "--only=torch-tuned", *sizes, "--json")
    [entry] = run.json["workloads"][0]["entries"]
    assert entry["tokens_per_second"] == pytest.approx(2 * (7 + 5) / entry["median_seconds"])
