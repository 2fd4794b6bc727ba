"""`compare`: each implementation's trace against that of NumPy in float64."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from rich.console import RenderableType

from triptych.models.costs.needs import bytes_to_compare_training
from triptych.models.running.backends import (
    IMPLEMENTATIONS,
    Backend,
    HostArray,
    device_for,
    get_backend,
)
from triptych.models.running.batches import Batch, random_batch
from triptych.models.sources import ModelName, Source, resolve
from triptych.models.text.tokenization import Tokenizer
from triptych.models.text_batches import Text, teacher_forced_batch
from triptych.system.display import Displayable
from triptych.system.memory import require_memory
from triptych.system.terminal import Progress, quiet
from triptych.verify.compare.forward import Contestant, run_pieces
from triptych.verify.compare.pieces import pieces_of, plan
from triptych.verify.compare.result import Findings, Outcome
from triptych.verify.compare.rounding import all_round_alike, first_tie
from triptych.verify.compare.tables import render
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import count_parameters
from triptych_specs.errors import InputError, require_at_least, require_at_most
from triptych_specs.options import CLASSIC, MODERN, require_options
from triptych_specs.scalars import with_python_numbers
from triptych_specs.shapes import choose_lengths
from triptych_specs.weights import check_dtype

OPTIONS = CLASSIC | MODERN
DEFAULT_BATCH_SIZE, DEFAULT_SRC_LEN, DEFAULT_TGT_LEN = 3, 12, 9
MOST_STEPS = 1_000_000
DEFAULT_TEXTS = ("A girl reads a book under the old oak tree.", "It is raining.")


class Comparison(Findings, Displayable):
    """The findings, which print as tables."""

    def __rich__(self) -> RenderableType:
        return render(self)


@with_python_numbers
def compare(
    model: ModelName = "base",
    *,
    text: str | Sequence[Text] | None = None,
    target: str | Sequence[str] | None = None,
    dtype: str = "float32",
    batch_size: int | None = None,
    src_len: int | None = None,
    tgt_len: int | None = None,
    gradients: bool = False,
    steps: int | None = None,
    learning_rate: float = 1e-3,
    seed: int = 0,
    device: str = "cpu",
    overrides: Mapping[str, Any] | None = None,
    progress: Progress = quiet,
) -> Comparison:
    """Run one model in PyTorch, Flax and NumPy, and compare every intermediate value.

    Each one's tuned path and cache are held against the same reference.

    A checkpoint runs with its own weights, on `text`: one text, several, or pairs. Its decoder is
    given `target`, which is the text itself by default. A bare config gets random weights, and
    a padded batch of random tokens.

    `gradients` adds the loss and every weight's gradient, PyTorch against Flax. `steps` trains both
    for that many steps, at a rate that peaks at `learning_rate`, and compares the losses.
    """
    dtype = check_dtype(dtype)
    require_at_least(0, seed=seed)
    require_at_least(1, steps=steps)
    require_at_most(MOST_STEPS, steps=steps)
    if not 0 < learning_rate < math.inf:
        raise InputError(f"learning_rate must be a positive number, not {learning_rate}")
    backends = [get_backend(impl, device_for(impl, device)) for impl in IMPLEMENTATIONS]
    source = resolve(model, overrides)
    config = source.config
    require_options(config, OPTIONS, "compare")
    batch, tokenizer = _choose_batch(
        source, text, target, (batch_size, src_len, tgt_len), dtype, seed
    )
    if gradients or steps:
        require_memory(bytes_to_compare_training(config, *_sizes(batch)))

    result = _compare_forward(source, batch, tokenizer, backends, dtype, seed, progress)
    parted = next(filter(None, map(result.first_divergence, IMPLEMENTATIONS)), None)
    if parted and dtype == "float32" and (result.router_tie or all_round_alike(result)):
        error = max(e for x in result.implementations.values() for *_, e in x.measured())
        again = _compare_forward(source, batch, tokenizer, backends, "float64", seed, progress)
        result = replace(
            again, router_tie=result.router_tie, float32_divergence=parted, float32_error=error
        )

    if gradients or steps:
        # Imported here, because training brings a tokenizer library and sacrebleu with it.
        from triptych.verify.compare.gradients import compare_gradients
        from triptych.verify.compare.lockstep import run_in_lockstep

        problem = config, dict(source.weights("float64", seed)), batch
        if gradients:
            found = compare_gradients(*problem, dtype, seed, device, progress)
            result = replace(result, gradients=found)
        if steps:
            trained = run_in_lockstep(*problem, steps, learning_rate, seed, device, progress)
            result = replace(result, steps=trained)
    return result


def _choose_batch(
    source: Source,
    text: str | Sequence[Text] | None,
    target: str | Sequence[str] | None,
    sizes: tuple[int | None, int | None, int | None],
    dtype: str,
    seed: int,
) -> tuple[Batch, Tokenizer | None]:
    """The input; and the tokenizer, if it came from text."""
    config, has_sizes = source.config, any(size is not None for size in sizes)
    if text is not None and has_sizes:
        raise InputError("the text decides the batch size and the lengths: give one or the other")
    if text is None and target is not None:
        raise InputError("a target needs a text")
    if text is None and (has_sizes or source.tokenizer is None):
        require_at_least(1, batch_size=sizes[0])
        batch_size = sizes[0] or DEFAULT_BATCH_SIZE
        lengths = choose_lengths(config, sizes[1], sizes[2], DEFAULT_SRC_LEN, DEFAULT_TGT_LEN)
        require_memory(plan(config, (batch_size, *lengths), dtype)[1])
        return random_batch(config, batch_size, *lengths, seed), None

    texts = DEFAULT_TEXTS if text is None else [text] if isinstance(text, str) else text
    batch = teacher_forced_batch(source, texts, [target] if isinstance(target, str) else target)
    return batch, source.tokenizer


def _sizes(batch: Batch) -> tuple[int, int, int]:
    """The batch size and the two lengths."""
    src, tgt = ((0, 0) if x is None else x.shape for x in (batch.src_padding, batch.tgt_padding))
    return src[0] or tgt[0], src[1], tgt[1]


def _compare_forward(
    source: Source,
    batch: Batch,
    tokenizer: Tokenizer | None,
    backends: list[Backend],
    dtype: str,
    seed: int,
    progress: Progress,
) -> Comparison:
    config = source.config
    by_layers, needed = plan(config, _sizes(batch), dtype)
    require_memory(needed)
    contestants = [Contestant(backend, dtype) for backend in backends]
    margins = run_pieces(pieces_of(source, batch, seed, by_layers), contestants, progress)

    outcomes = {x.backend.name: _outcome(x, config, batch, tokenizer) for x in contestants}
    ids = {side: batch.arguments[side] for side in ("src", "tgt") if side in batch.arguments}
    return Comparison(
        source.name,
        config,
        dtype,
        real_weights=source.checkpoint is not None,
        input_shapes={side: array.shape for side, array in ids.items()},
        formula=count_parameters(config),
        implementations=outcomes,
        read_tokens=_spelled(_real_rows(ids.get("tgt"), batch), tokenizer),
        by_layers=by_layers,
        router_tie=first_tie(margins, [outcome.errors for outcome in outcomes.values()], dtype),
    )


def _outcome(
    contestant: Contestant, config: TransformerConfig, batch: Batch, tokenizer: Tokenizer | None
) -> Outcome:
    backend, errors = contestant.backend, contestant.errors()
    predicted = _real_rows(contestant.likeliest, batch) if tokenizer else None
    with backend.running(contestant.dtype):
        return Outcome(
            parameters=backend.module().count_parameters(config),
            output_shape=contestant.output_shape,
            output_dtype=contestant.output_dtype,
            masks_equal=_masks_are_right(backend, config, batch),
            errors=errors.pop("traced"),
            path_errors=errors,
            predicted_ids=predicted,
            predicted_tokens=_spelled(predicted, tokenizer),
        )


def _masks_are_right(backend: Backend, config: TransformerConfig, batch: Batch) -> bool:
    """Whether `create_masks` gives what the definition does. One stack serves as both."""
    first, last = config.stacks[0], config.stacks[-1]
    src = batch.arguments["src" if first == "encoder" else "tgt"]
    tgt = batch.arguments["src" if last == "encoder" else "tgt"]
    pad_ids = config.pad_id(first), config.pad_id(last)
    masks = backend.module().create_masks(backend.array(src), backend.array(tgt), *pad_ids)
    future = ~np.tri(tgt.shape[1], dtype=bool)
    expected = (src == pad_ids[0])[:, None, None], (tgt == pad_ids[1])[:, None, None] | future
    return all(map(np.array_equal, map(backend.numpy, masks), expected))


def _real_rows(ids: HostArray | None, batch: Batch) -> list[list[int]] | None:
    if ids is None or batch.tgt_padding is None:
        return None
    return [row[~padding].tolist() for row, padding in zip(ids, batch.tgt_padding, strict=True)]


def _spelled(rows: list[list[int]] | None, tokenizer: Tokenizer | None) -> list[list[str]] | None:
    if rows is None or tokenizer is None:
        return None
    return [[tokenizer.piece(token, target=True) for token in row] for row in rows]
