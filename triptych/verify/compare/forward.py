"""The three forward passes, their tuned paths and their caches, against NumPy in float64."""

import gc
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
from triptych.verify.compare.pieces import Piece
from triptych.verify.compare.result import Outcome
from triptych.verify.compare.rounding import router_margins
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import count_parameters

CACHED_STEPS = 16  # the last tokens are read one at a time, and those before them at once
_WORTH_COLLECTING = 10_000_000  # parameters: with the frameworks loaded, a collection is slow

Trace = dict[str, HostArray]
Observer = Callable[[str, HostArray], None]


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
        self._output_dtype = ""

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
                masks_equal=_masks_are_right(self.backend, config, batch),
                errors=errors.pop("traced"),
                path_errors=errors,
                predicted_ids=ids,
                predicted_tokens=tokens,
            )

    def run(self, piece: Piece, reference: Trace) -> None:
        backend, batch, expected = self.backend, piece.batch, reference["output"]
        paddings = batch.src_padding, batch.tgt_padding
        model = self.build(piece)
        trace = self.trace(model, piece)
        for step, value in reference.items():
            if name := piece.whole_name(step):
                self._note("traced", name, step_error(step, trace.get(step), value, *paddings))
        if piece.name == "output":
            self._note_output(trace["output"], piece.vocabulary.start)
        del trace

        model = backend.module().optimize(model)
        output = piece.real_output(backend.numpy(model(**backend.arrays(batch.arguments))))
        self._note("tuned", piece.name, step_error("output", output, expected, *paddings))
        if piece.config.has_decoder:
            output = piece.real_output(_cached_logits(backend, model, batch))
            last = np.s_[:, -output.shape[1] :]
            error = step_error(
                "output", output, expected[last], None, padding_of("output", *paddings)[last]
            )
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
        if piece.steps:
            progress(f"Running {piece.name} in all three")
        else:
            progress("Running the reference: NumPy in float64")
        expected = reference.trace(reference.build(piece), piece)
        for step, margin in router_margins(piece.config, expected, piece.batch).items():
            if name := piece.whole_name(step):
                margins[name] = margin
        for step, value in expected.items():
            if name := piece.whole_name(step):
                observe(name, value)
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
    ends = range(max(length - CACHED_STEPS, 1), length + 1)
    cache = BeamCache(backend, model, rows, length, *source, prompt_length=ends[0])
    reads = [np.s_[:, start:end] for start, end in zip([0, *ends], ends, strict=False)]
    return np.stack([cache.step(tgt[x], positions[x], padding[x]) for x in reads], axis=1)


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


def spelled_rows(
    ids: HostArray | None, batch: Batch, tokenizer: Tokenizer | None
) -> tuple[list[list[int]], list[list[str]]] | tuple[None, None]:
    """The ids at a text's real target positions, and their tokens."""
    if ids is None or tokenizer is None or batch.tgt_padding is None:
        return None, None
    rows = [row[~padding].tolist() for row, padding in zip(ids, batch.tgt_padding, strict=True)]
    return rows, [[tokenizer.piece(token, target=True) for token in row] for row in rows]
