"""`compare`: each implementation's trace against that of NumPy in float64."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from triptych.models.costs.needs import bytes_to_compare_training
from triptych.models.running.backends import IMPLEMENTATIONS, device_for, get_backend
from triptych.models.running.batches import Batch, random_batch
from triptych.models.sources import ModelName, Source, resolve
from triptych.models.text.tokenization import Tokenizer
from triptych.models.text_batches import Text, teacher_forced_batch
from triptych.system.memory import require_memory
from triptych.system.terminal import Progress, quiet
from triptych.verify.compare.forward import Contestant, Observer, run_pieces, spelled_rows
from triptych.verify.compare.objective import Problem, without_head
from triptych.verify.compare.pieces import pieces_of, plan
from triptych.verify.compare.result import Comparison
from triptych.verify.compare.rounding import all_round_alike, first_tie
from triptych_specs.counts import count_parameters
from triptych_specs.errors import InputError, require_at_least, require_at_most
from triptych_specs.scalars import with_python_numbers
from triptych_specs.shapes import choose_lengths, weight_shapes
from triptych_specs.weights import check_dtype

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
    overrides: Mapping[str, object] | None = None,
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
    require_at_least(1, steps=steps)
    require_at_most(MOST_STEPS, steps=steps)
    if not 0 < learning_rate < math.inf:
        raise InputError(f"learning_rate must be a positive number, not {learning_rate}")
    source = resolve(model, overrides)
    config, sizes = source.config, (batch_size, src_len, tgt_len)
    batch, tokenizer = choose_batch(source, text, target, dtype, seed, sizes)
    if not (gradients or steps):
        return compare_forward(source, batch, tokenizer, dtype, seed, device, progress)
    # Imported here, because training brings a tokenizer library and sacrebleu with it.
    from triptych.verify.compare.gradients import compare_gradients
    from triptych.verify.compare.lockstep import run_in_lockstep

    require_memory(bytes_to_compare_training(config, *sizes_of(batch)))
    result = compare_forward(source, batch, tokenizer, dtype, seed, device, progress)
    body, stored = without_head(config), source.weights("float64", seed)
    weights = {name: stored[name] for name in weight_shapes(body)}
    problem = Problem(body, weights, batch, seed, device, progress)
    return replace(
        result,
        gradients=compare_gradients(problem, check_dtype(dtype)) if gradients else None,
        steps=run_in_lockstep(problem, steps, learning_rate) if steps else None,
    )


def choose_batch(
    source: Source,
    text: str | Sequence[Text] | None,
    target: str | Sequence[str] | None,
    dtype: str,
    seed: int,
    sizes: tuple[int | None, int | None, int | None] = (None, None, None),
) -> tuple[Batch, Tokenizer | None]:
    """The input; and the tokenizer, if it came from text."""
    check_dtype(dtype)
    require_at_least(0, seed=seed)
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


def sizes_of(batch: Batch) -> tuple[int, int, int]:
    """The batch size and the two lengths."""
    src, tgt = ((0, 0) if x is None else x.shape for x in (batch.src_padding, batch.tgt_padding))
    return src[0] or tgt[0], src[1], tgt[1]


def compare_forward(
    source: Source,
    batch: Batch,
    tokenizer: Tokenizer | None,
    dtype: str,
    seed: int,
    device: str,
    progress: Progress,
    observe: Observer = lambda trace: None,
) -> Comparison:
    """`observe` is shown the reference's traced values."""
    config, dtype = source.config, check_dtype(dtype)
    backends = [get_backend(impl, device_for(impl, device)) for impl in IMPLEMENTATIONS]
    by_layers, needed = plan(config, sizes_of(batch), dtype)
    require_memory(needed)
    tokenizer = tokenizer if config.predicts_tokens else None
    contestants = [Contestant(backend, dtype) for backend in backends]
    margins = run_pieces(pieces_of(source, batch, seed, by_layers), contestants, progress, observe)

    outcomes = {x.backend.name: x.outcome(config, batch, tokenizer) for x in contestants}
    ids = {side: batch.arguments[side] for side in ("src", "tgt") if side in batch.arguments}
    result = Comparison(
        source.name,
        config,
        dtype,
        real_weights=source.checkpoint is not None,
        input_shapes={side: array.shape for side, array in ids.items()},
        formula=count_parameters(config),
        implementations=outcomes,
        read_tokens=spelled_rows(ids.get("tgt"), batch, tokenizer)[1],
        by_layers=by_layers,
        router_tie=first_tie(margins, [outcome.errors for outcome in outcomes.values()], dtype),
    )
    parted = next(filter(None, map(result.first_divergence, outcomes)), None)
    if not (parted and dtype == "float32" and (result.router_tie or all_round_alike(result))):
        return result
    error = max(e for outcome in outcomes.values() for *_, e in outcome.measured())
    again = compare_forward(source, batch, tokenizer, "float64", seed, device, progress)
    return replace(
        again, router_tie=result.router_tie, float32_divergence=parted, float32_error=error
    )
