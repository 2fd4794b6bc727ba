"""The loss that evens out the experts' loads, and the loads that a run shows."""

import importlib
import json

import numpy as np
import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import impl_torch
from tests.support import TINY
from tests.training.support import LanguageProject, latest, metrics
from triptych.training.packing import Packer
from triptych.training.snapshots import read_snapshot
from triptych.training.state import TrainingState
from triptych.training.steps import trainer_class
from triptych_specs.training import StepSettings
from triptych_specs.weights import init_weights

CONFIG = TINY.replace(num_encoder_layers=1, num_decoder_layers=1, dropout=0.0, num_experts=5)
WEIGHTS = init_weights(CONFIG, dtype="float64")
SOURCES = [[3, 4, 5, 2], [6, 2], [7, 8, 9, 10, 11, 2], [12, 13, 2], [14, 2]]
TARGETS = [[15, 2], [16, 17, 18, 2], [19, 20, 2], [21, 22, 23, 24, 25, 2], [26, 2]]
[BATCH] = Packer(SOURCES, TARGETS, batch_tokens=40, start_id=1).in_order()
EXPERTS = ["--set=num_experts=4", "--set=experts_per_token=1", "--set=renormalize_experts=false"]


def test_the_loss_is_that_of_transformers(backend):
    balancing = importlib.import_module(f"impl_{backend.name}.modern.balancing")
    layers = 2 * np.random.default_rng(0).normal(size=(3, 2, 7, 6)).astype("float32")
    real = np.arange(7) < np.array([[7], [3]])
    expected = load_balancing_loss_func(
        tuple(torch.tensor(layers).flatten(1, 2)), 6, 2, torch.tensor(real)
    )
    layers, real = backend.arrays({"layers": layers, "real": real}).values()
    choices = sum(balancing.count_choices(logits, real, 2) for logits in layers)
    loss = sum(balancing.balancing_loss(logits, real, choices, 2) for logits in layers)
    assert float(loss) == pytest.approx(float(expected), rel=1e-6)


def plain_steps():
    """Two steps on one pair at a time, with transformers' loss."""
    model = impl_torch.Transformer.from_weights(CONFIG, WEIGHTS)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, betas=(0.9, 0.98), eps=1e-6)
    for _ in range(2):
        traces = [
            model.trace(torch.tensor([source]), torch.tensor([[1, *target[:-1]]]))
            for source, target in zip(SOURCES, TARGETS, strict=True)
        ]
        logits = torch.cat([trace["output"][0] for trace in traces])
        routers = tuple(x[0] for trace in traces for n, x in trace.items() if n.endswith("router"))
        labels = torch.tensor(np.concatenate(TARGETS))
        loss = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)
        loss = loss + 0.5 * load_balancing_loss_func(routers, 5, 2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


@pytest.mark.parametrize(
    ("impl", "micro_batches"),
    [
        ("torch", 1),
        ("torch", 3),
        *(pytest.param("flax", n, marks=pytest.mark.slow) for n in (1, 3)),
    ],
)
def test_steps_add_it_for_the_whole_batch_however_that_is_cut(impl, micro_batches):
    settings = StepSettings(epsilon=1e-6, balancing_weight=0.5, micro_batches=micro_batches)
    with trainer_class(impl, "float64") as make:
        trainer = make(CONFIG, TrainingState.start(WEIGHTS), settings)
        losses = [trainer.step(BATCH, 0.01) for _ in range(2)]
        counts = trainer.tokens_by_expert(BATCH)
    assert losses == pytest.approx(list(plain_steps()), abs=1e-6)  # transformers' sums are float32
    assert {layer: sum(count) for layer, count in counts.items()} == {
        "encoder.layers.0": 2 * sum(map(len, SOURCES)),
        "decoder.layers.0": 2 * sum(map(len, TARGETS)),
    }


def test_a_run_shows_the_loads_and_the_loss_evens_them_out(tmp_path):
    project, busiest = LanguageProject(tmp_path), []
    for weight in (0, 1):
        options = [*EXPERTS, "--steps=30", "--set=learning_rate=0.02", "--set=checkpoint_every=30"]
        run = project.train(*options, f"--set=balancing_weight={weight}", out=str(weight))
        loads = json.loads(run.out)["expert_loads"]
        assert loads == metrics(tmp_path / str(weight))[-1]["expert_loads"]
        assert sum(loads["decoder.layers.0"]) == pytest.approx(1)
        busiest.append(max(loads["decoder.layers.0"]))
    assert busiest[1] < 0.4 < busiest[0]


def test_a_stored_run_that_names_no_weight_goes_on_without_the_loss(tmp_path):
    LanguageProject(tmp_path).train(*EXPERTS, "--steps=1")
    file = latest(tmp_path / "run") / "training.json"
    table = json.loads(file.read_text())
    assert table["recipe"].pop("balancing_weight") == 0.01
    file.write_text(json.dumps(table))
    assert read_snapshot(file.parent).recipe.balancing_weight == 0
