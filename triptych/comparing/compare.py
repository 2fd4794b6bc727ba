"""`compare`: each implementation's trace against that of NumPy in float64."""

import gc
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from triptych.comparing.result import Comparison, Outcome
from triptych.loading.sources import ModelName, Source, resolve
from triptych.loading.text_batches import Text, teacher_forced_batch
from triptych.output.terminal import Progress, quiet
from triptych.running.agreement import step_error
from triptych.running.backends import IMPLEMENTATIONS, Backend, HostArray, device_for, get_backend
from triptych.running.batches import Batch, random_batch
from triptych.sizing.needs import bytes_to_compare, bytes_to_compare_training
from triptych.system.memory import require_memory
from triptych.text.tokenization import Tokenizer
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import count_parameters
from triptych_specs.errors import InputError, require_at_least, require_at_most
from triptych_specs.scalars import with_python_numbers
from triptych_specs.shapes import choose_lengths
from triptych_specs.weights import Weight, check_dtype

DEFAULT_BATCH_SIZE, DEFAULT_SRC_LEN, DEFAULT_TGT_LEN = 3, 12, 9
MOST_STEPS = 1_000_000
DEFAULT_TEXTS = ("A girl reads a book under the old oak tree.", "It is raining.")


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
    batch, tokenizer = _choose_batch(
        source, text, target, (batch_size, src_len, tgt_len), dtype, seed
    )
    if gradients or steps:
        require_memory(bytes_to_compare_training(config, *_sizes(batch)))

    progress("Running the reference: NumPy in float64")
    weights = source.weights("float64", seed)
    reference = get_backend("numpy").build(config, weights).trace(**batch.arguments)
    if dtype != "float64":
        del weights
        weights = source.weights(dtype, seed)

    outcomes = {}
    for backend in backends:
        progress(f"Running {backend.label} in {dtype}")
        with backend.running(dtype):
            outcomes[backend.name] = _run(backend, config, weights, batch, reference, tokenizer)
        gc.collect()  # so that only one model is held at a time

    del weights, reference
    differentiated = trained = None
    if gradients or steps:
        # Imported here, because training brings a tokenizer library and sacrebleu with it.
        from triptych.comparing.gradients import compare_gradients
        from triptych.comparing.lockstep import run_in_lockstep

        problem = config, dict(source.weights("float64", seed)), batch
        if gradients:
            differentiated = compare_gradients(*problem, dtype, seed, device, progress)
        if steps:
            trained = run_in_lockstep(*problem, steps, learning_rate, seed, device, progress)

    ids = {side: batch.arguments[side] for side in ("src", "tgt") if side in batch.arguments}
    return Comparison(
        source.name,
        config,
        dtype,
        real_weights=source.checkpoint is not None,
        input_shapes={side: array.shape for side, array in ids.items()},
        formula=count_parameters(config),
        implementations=outcomes,
        read_tokens=_pieces(_real_rows(ids.get("tgt"), batch), tokenizer),
        gradients=differentiated,
        steps=trained,
    )


def _choose_batch(
    source: Source,
    text: str | Sequence[Text] | None,
    target: str | Sequence[str] | None,
    sizes: tuple[int | None, int | None, int | None],
    dtype: str,
    seed: int,
) -> tuple[Batch, Tokenizer | None]:
    """The input, once it is known to fit in memory; and the tokenizer, if it came from text."""
    config, has_sizes = source.config, any(size is not None for size in sizes)
    if text is not None and has_sizes:
        raise InputError("the text decides the batch size and the lengths: give one or the other")
    if text is None and target is not None:
        raise InputError("a target needs a text")
    if text is None and (has_sizes or source.tokenizer is None):
        require_at_least(1, batch_size=sizes[0])
        batch_size = sizes[0] or DEFAULT_BATCH_SIZE
        lengths = choose_lengths(config, sizes[1], sizes[2], DEFAULT_SRC_LEN, DEFAULT_TGT_LEN)
        require_memory(bytes_to_compare(config, batch_size, *lengths, dtype))
        return random_batch(config, batch_size, *lengths, seed), None

    texts = DEFAULT_TEXTS if text is None else [text] if isinstance(text, str) else text
    batch = teacher_forced_batch(source, texts, [target] if isinstance(target, str) else target)
    require_memory(bytes_to_compare(config, *_sizes(batch), dtype))
    return batch, source.tokenizer


def _sizes(batch: Batch) -> tuple[int, int, int]:
    """The batch size and the two lengths."""
    src, tgt = ((0, 0) if x is None else x.shape for x in (batch.src_padding, batch.tgt_padding))
    return src[0] or tgt[0], src[1], tgt[1]


def _run(
    backend: Backend,
    config: TransformerConfig,
    weights: Mapping[str, Weight],
    batch: Batch,
    reference: dict[str, HostArray],
    tokenizer: Tokenizer | None,
) -> Outcome:
    trace = backend.build(config, weights).trace(**backend.arrays(batch.arguments))
    errors = dict.fromkeys(reference, math.inf)
    for step in reference.keys() & trace.keys():
        actual = backend.numpy(trace[step])
        errors[step] = step_error(
            step, actual, reference[step], batch.src_padding, batch.tgt_padding
        )
    output = backend.numpy(trace["output"])
    predicted = _real_rows(output.argmax(axis=-1), batch) if tokenizer else None
    return Outcome(
        parameters=backend.module().count_parameters(config),
        output_shape=output.shape,
        output_dtype=str(output.dtype),
        masks_equal=_masks_are_right(backend, config, batch),
        errors=errors,
        predicted_ids=predicted,
        predicted_tokens=_pieces(predicted, tokenizer),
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


def _pieces(rows: list[list[int]] | None, tokenizer: Tokenizer | None) -> list[list[str]] | None:
    if rows is None or tokenizer is None:
        return None
    return [[tokenizer.piece(token, target=True) for token in row] for row in rows]
