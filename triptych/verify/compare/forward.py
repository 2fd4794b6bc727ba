"""The three forward passes, their tuned paths and their caches, against NumPy in float64."""

import gc
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from triptych.models.generation.beam_cache import BeamCache
from triptych.models.running.backends import Backend, HostArray, get_backend
from triptych.models.running.batches import Batch
from triptych.models.running.interface import Model
from triptych.models.text.tokenization import Tokenizer
from triptych.system.terminal import Progress
from triptych.verify.agreement import padding_of, step_error
from triptych.verify.compare.masks import applies_right_masks
from triptych.verify.compare.pieces import Piece
from triptych.verify.compare.result import Outcome
from triptych.verify.compare.rounding import router_margins
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import count_parameters

CACHED_STEPS = 16  # the last tokens are read one at a time, and those before them at once
_WORTH_COLLECTING = 10_000_000  # parameters: with the frameworks loaded, a collection is slow

Trace = dict[str, HostArray]
Observer = Callable[[Trace], None]


class Runner:
    """One implementation on its way through the pieces, on its own states."""

    def __init__(self, backend: Backend, dtype: str) -> None:
        self.backend, self.dtype = backend, dtype
        self._states: Trace = {}  # the latest of the layers' results

    def build(self, piece: Piece) -> Model:
        return self.backend.build(piece.config, piece.weights_after(self._states, self.dtype))

    def trace(self, model: Model, piece: Piece) -> Trace:
        """Under the piece's own names."""
        arguments = self.backend.arrays(piece.batch.arguments)
        traced = (
            model.trace(**arguments) if piece.steps else self.backend.trace_once(model, arguments)
        )
        trace = {step: self.backend.numpy(value) for step, value in traced.items()}
        trace["output"] = piece.real_output(trace["output"])
        if piece.steps:
            needed = [*piece.reads.values(), "decoder.embedding"]
            self._states = {step: x for step, x in self._states.items() if step in needed}
            self._states |= {name: trace[step] for step, name in piece.steps.items()}
        return trace


class Contestant(Runner):
    """A runner that is held against the reference."""

    def __init__(self, backend: Backend, dtype: str) -> None:
        super().__init__(backend, dtype)
        self._errors: dict[str, dict[str, float]] = defaultdict(dict)  # by path, then by step
        self._top: HostArray | float = -np.inf
        self._likeliest: HostArray = np.zeros((), int)  # the next token, at each position
        self._output_shape: tuple[int, ...] = ()
        self._output_dtype, self._masks_equal = "", True

    def outcome(
        self, config: TransformerConfig, batch: Batch, tokenizer: Tokenizer | None
    ) -> Outcome:
        places = {"encoder": 0, "decoder": 1, "output": 2}
        errors = {
            path: {x: found[x] for x in sorted(found, key=lambda x: places[x.split(".")[0]])}
            for path, found in self._errors.items()
        }
        ids, tokens = spelled_rows(self._likeliest, batch, tokenizer)
        with self.backend.running(self.dtype):
            return Outcome(
                parameters=self.backend.module().count_parameters(config),
                output_shape=self._output_shape,
                output_dtype=self._output_dtype,
                masks_equal=self._masks_equal,
                errors=errors.pop("traced"),
                path_errors=errors,
                predicted_ids=ids,
                predicted_tokens=tokens,
            )

    def run(self, piece: Piece, reference: Trace) -> None:
        backend, batch, expected = self.backend, piece.batch, reference["output"]
        paddings = batch.src_padding, batch.tgt_padding
        model = self.build(piece)
        self._masks_equal &= applies_right_masks(backend, model, batch)
        trace = piece.renamed(self.trace(model, piece))
        for step, value in piece.renamed(reference).items():
            self._note("traced", step, step_error(step, trace.get(step), value, *paddings))
        if piece.name == "output":
            self._note_output(trace["output"], piece.vocabulary.start)
        del trace

        model = tuned = backend.module().optimize(model)
        # Left to itself, it would take the padding out of large batches only.
        for work in (sys.maxsize, 0):
            tuned.packs_from = work
            output = piece.real_output(backend.numpy(model(**backend.arrays(batch.arguments))))
            self._note("tuned", piece.name, step_error("output", output, expected, *paddings))
        if piece.config.predicts_tokens:
            output = piece.real_output(_cached_logits(backend, model, batch))
            last, padding = np.s_[:, -output.shape[1] :], padding_of("output", *paddings)
            error = step_error("output", output, expected[last], None, padding[last])
            self._note("cached", piece.name, error)

    def _note(self, path: str, step: str, error: float) -> None:
        self._errors[path][step] = max(self._errors[path].get(step, 0.0), error)

    def _note_output(self, output: HostArray, first_id: int) -> None:
        is_higher = output.max(axis=-1) > self._top
        self._likeliest = np.where(is_higher, first_id + output.argmax(axis=-1), self._likeliest)
        self._top = np.maximum(self._top, output.max(axis=-1))
        self._output_shape = (*output.shape[:-1], first_id + output.shape[-1])
        self._output_dtype = str(output.dtype)


def run_pieces(
    pieces: Iterable[Piece],
    contestants: Sequence[Contestant],
    progress: Progress,
    observe: Observer,
) -> dict[str, float]:
    """Returns how close each router of the reference came to choosing other experts."""
    reference = Runner(get_backend("numpy"), "float64")
    margins: dict[str, float] = {}
    for piece in pieces:
        what = f"{piece.name} in all three" if piece.steps else "the reference: NumPy in float64"
        progress(f"Running {what}")
        model = reference.build(piece)
        expected = reference.trace(model, piece)
        margins |= piece.renamed(router_margins(model, expected, piece.batch))
        del model
        observe(piece.renamed(expected))
        for contestant in contestants:
            if not piece.steps:
                progress(f"Running {contestant.backend.label} in {contestant.dtype}")
            with contestant.backend.running(contestant.dtype):
                contestant.run(piece, expected)
            if count_parameters(piece.config).total > _WORTH_COLLECTING:
                gc.collect()  # so that only one model is held at a time
    return margins


def _cached_logits(backend: Backend, model: Model, batch: Batch) -> HostArray:
    """Those after each of the target's last tokens."""
    tgt = batch.arguments["tgt"]
    padding = padding_of("output", batch.src_padding, batch.tgt_padding)
    rows, length = tgt.shape
    source = batch.arguments.get("src"), batch.src_padding, batch.arguments.get("src_types")
    positions = np.tile(np.arange(length), (rows, 1))  # the padding is on the right
    config, prompt = model.config, max(length - CACHED_STEPS, 1)
    if config.rotates_by_length and length > config.original_len:
        prompt = max(prompt, config.original_len + 1)  # a shorter input is turned in another way
    ends = range(prompt, length + 1)
    cache = BeamCache(backend, model, rows, length, *source, prompt_length=ends[0])
    reads = [np.s_[:, start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return np.stack([cache.step(tgt[x], positions[x], padding[x]) for x in reads], axis=1)


def spelled_rows(
    ids: HostArray | None, batch: Batch, tokenizer: Tokenizer | None
) -> tuple[list[list[int]], list[list[str]]] | tuple[None, None]:
    """The ids at a text's real target positions, and their tokens."""
    if ids is None or tokenizer is None or batch.tgt_padding is None:
        return None, None
    rows = [row[~padding].tolist() for row, padding in zip(ids, batch.tgt_padding, strict=True)]
    return rows, [[tokenizer.piece(token, target=True) for token in row] for row in rows]
