"""The workload of training steps: forward, loss, backward and Adam's update, with dropout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from triptych.benchmarking.compiling import compile_training, train_in_bfloat16
from triptych.benchmarking.contest import IMPORTS, Contestant, Runner, Seat, Workload
from triptych.benchmarking.models import Stored, ours
from triptych.benchmarking.records import Kind, Race
from triptych.models.costs.formulas import training_flops
from triptych.training.process_settings import halve_the_cpu, reusing_memory
from triptych.training.state import TrainingState
from triptych.training.steps import TRAINABLE, Trainer, mean_loss, trainer_class
from triptych.verify.agreement import TOLERANCES
from triptych.verify.compare.objective import SETTINGS, reference_loss
from triptych_specs.training import PackedBatch, Rows

if TYPE_CHECKING:
    from triptych.benchmarking.stock_training import StockTrainer

_LEARNING_RATE = 1e-4
# What PyTorch's own layers can express, around our embeddings and our output layer.
_STOCK_OPTIONS = frozenset(
    """
    src_vocab_size tgt_vocab_size d_model num_heads d_ff num_encoder_layers num_decoder_layers
    max_len dropout src_pad_id tgt_pad_id activation=gelu activation=gelu_tanh activation=silu
    norm_first final_norm embedding_norm layer_norm_eps norm_bias positions=sinusoidal_halves
    positions=learned positions=none position_offset type_vocab_size scale_embeddings
    attention_bias feed_forward_bias output_bias
    tie_embeddings=decoder tie_embeddings=inputs tie_embeddings=all
    """.split()  # noqa: SIM905
)


@dataclass(frozen=True)
class Training:
    """The same sentences twice. A call takes one step on each batch of its kind."""

    model: Stored
    padded: Sequence[PackedBatch]  # one sentence to a row, which is all that stock layers take
    packed: Sequence[PackedBatch]


def training_workload(title: str, task: Training) -> Workload:
    config, weights = task.model.config, task.model.source().weights("float64")
    reference = mean_loss(partial(reference_loss, config, dict(weights)), task.padded)

    def error(output: tuple[float, float]) -> float:
        before, after = output  # steps that did not lower the loss are not worth timing
        return abs(before - reference) / reference if after < before else math.inf

    flops = sum(
        training_flops(config, 1, *(_length(rows, row) for rows in (batch.src, batch.tgt)))
        for batch in task.padded
        for row in range(len(batch.labels))
    )
    race = Race(
        name="train",
        title=title,
        error_measure="of the loss before any step, dropout off, relative to NumPy's in float64",
        tolerance=TOLERANCES["float32"].output,
        useful_flops=flops,
        tokens=sum(batch.num_tokens for batch in task.padded),
    )
    return Workload(race, task, error, config)


def build_training(impl: str, kind: Kind, task: Training, seat: Seat) -> Runner:
    halve_the_cpu(impl, seat.device)  # as the command does
    seat.backend(impl)
    make_trainer = seat.for_life.enter_context(trainer_class(impl, "float32", seat.device))
    state = TrainingState.start(dict(task.model.source().weights()))
    trainer = make_trainer(task.model.config, state, SETTINGS)
    if kind == "bfloat16":
        train_in_bfloat16(trainer.layers(), impl, seat.device)
    elif kind == "compiled":
        compile_training(trainer.layers(), seat)
    return _runner(trainer, task.packed, seat)


def _build_stock(task: Training, seat: Seat) -> Runner:
    from triptych.benchmarking.stock_training import StockTrainer

    seat.backend("torch")
    weights = dict(task.model.source().weights())
    trainer = StockTrainer(task.model.config, weights, SETTINGS, seat.device)
    return _runner(trainer, task.padded, seat)


def _runner(
    trainer: "Trainer | StockTrainer", batches: Sequence[PackedBatch], seat: Seat
) -> Runner:
    seat.for_life.enter_context(reusing_memory())  # as the command does; the peer gains from it too
    with seat.untimed():
        before = mean_loss(trainer.loss, batches)
    return Runner(
        lambda: [trainer.step(batch, _LEARNING_RATE) for batch in batches],
        lambda _: (before, mean_loss(trainer.loss, batches)),
    )


def _length(rows: Rows | None, row: int) -> int:
    return 0 if rows is None else int(rows.sentences[row].sum())


TRAINERS = [
    *ours(build_training, "tuned", "compiled", "bfloat16", among=TRAINABLE),
    Contestant(
        "nn", "nn.Transformer", "peer", _build_stock, IMPORTS["torch"], supports=_STOCK_OPTIONS
    ),
]
