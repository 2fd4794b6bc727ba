"""A model with its tokenizer and generation settings, ready to run on text."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, Self

from triptych.models.checkpoints.origin import Origin
from triptych.models.costs.needs import bytes_to_load
from triptych.models.generation.decoding import decode
from triptych.models.generation.lines import Generated, Lines, Prompt, as_prompts
from triptych.models.generation.memory_check import require_memory_for_batch
from triptych.models.generation.request import Request
from triptych.models.generation.settings import GenerationSettings
from triptych.models.running.backends import Backend, HostArray, get_backend
from triptych.models.running.interface import Array
from triptych.models.sources import ModelName, Source, locate, resolve
from triptych.models.text.labels import Span, best_answer, label_scores, labelled_spans
from triptych.models.text.tokenization import Encoding, Tokenizer
from triptych.models.text_batches import Text, encode_texts, input_batch
from triptych.system.memory import require_memory
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, require_at_least
from triptych_specs.weights import Weight, check_dtype


class LoadedModel:
    """What `load` returns: `config`, `model` (the implementation's own), and these methods."""

    def __init__(
        self,
        backend: Backend,
        config: TransformerConfig,
        weights: Callable[[], Mapping[str, Weight]],
        tokenizer: Tokenizer | None,
        settings: Callable[[], GenerationSettings],
        dtype: str = "float32",
        optimize: bool = True,
        origin: Callable[[], Origin | None] | None = None,
    ) -> None:
        self.config, self.tokenizer = config, tokenizer
        self._backend, self._read_settings, self._origin = backend, settings, origin
        self._dtype = "float32" if dtype == "bfloat16" else dtype
        with backend.running(self._dtype):
            self.model = backend.build(config, weights())
            if optimize:
                products = dtype if dtype == "bfloat16" else None
                self.model = backend.tune(self.model, products)
        # A tuned model cannot hand its weights back, so `save` reads them again.
        self._read_weights = weights if optimize else None

    @classmethod
    def from_weights(
        cls,
        config: TransformerConfig,
        weights: Mapping[str, Weight],
        tokenizer: Tokenizer | None,
        settings: GenerationSettings,
        impl: str = "torch",
        device: str = "cpu",
    ) -> Self:
        """From memory instead of from files."""
        dtype = str(next(iter(weights.values())).dtype)
        backend = get_backend(impl, device)
        return cls(backend, config, partial(dict, weights), tokenizer, settings.replace, dtype)

    @cached_property
    def settings(self) -> GenerationSettings:
        """Read on first use: a file that cannot be read should stop nothing but generation."""
        return self._read_settings()

    def tokenize(
        self, texts: str | Sequence[Text], *, truncate: bool | None = None
    ) -> dict[str, Array]:
        """Keyword arguments for `self.model`, from texts or from pairs of texts.

        Without a task head, an encoder-decoder's `tgt` is still to be added. With `truncate`, a
        text is cut to `max_len`. A sentence-transformers model's texts are cut to its own limit, as
        in its training, unless `truncate` is False.
        """
        with self._backend.running(self._dtype):
            return self._arguments(self._encode(texts, truncate))

    def classify(
        self, texts: str | Sequence[Text], *, batch_size: int = 32, truncate: bool | None = None
    ) -> list[dict[str, float]]:
        """For each text or pair of texts, every label with its probability, the best first."""
        self._require_head("classify", "sequence")
        encodings, origin = self._encode(texts, truncate), self._origin and self._origin()
        problem = origin.table.get("problem_type") if origin else None
        for ids in (encoding.ids for encoding in encodings if not self.config.has_encoder):
            while len(ids) > 1 and ids[-1] == self.config.tgt_pad_id:  # as it was in training
                ids.pop()
        logits = self._run_head(encodings, batch_size)
        return [label_scores(each, self.config.labels, problem) for each in logits]

    def find_spans(
        self, texts: str | Sequence[Text], *, batch_size: int = 32, truncate: bool | None = None
    ) -> list[list[Span]]:
        """For each text, its labelled spans. For each (question, passage), the best answer."""
        self._require_head("find_spans", "tokens", "spans")
        texts = [texts] if isinstance(texts, str) else texts
        encodings, answers = self._encode(texts, truncate), self.config.task_head == "spans"
        if answers and any(isinstance(text, str) for text in texts):
            raise InputError("this model answers questions: give a list of (question, passage)")
        passages = [text if isinstance(text, str) else text[1] for text in texts]
        find = best_answer if answers else partial(labelled_spans, self.config.labels)
        return list(map(find, self._run_head(encodings, batch_size), encodings, passages))

    def generate(self, texts: Prompt | Iterable[Prompt], **options: Any) -> list[str]:
        """The new text for each input, in order. Takes the options of `stream`."""
        return [result.text for result in self.stream(texts, **options)]

    def stream(
        self,
        texts: Prompt | Iterable[Prompt],
        *,
        batch_size: int = 32,
        truncate: bool = False,
        chat: bool = False,
        on_text: Callable[[str], None] | None = None,
        **settings: object,
    ) -> Iterator[Generated]:
        """Each input's `text` and `tokens`, in order, reading only a few batches ahead.

        An input is a text or a list of messages; with `chat`, a text is a user's message.
        `on_text` is given the text so far after each token, if one sequence is being generated.
        `settings`, such as `num_beams` or `max_new_tokens`, override the checkpoint's.
        """
        tokenizer = self._require_tokenizer()
        lines = Lines(self.config, self.settings.overridden(**settings), tokenizer)
        watch = (lambda tokens: on_text(tokenizer.decode(tokens))) if on_text else None
        prompts = lines.read(as_prompts(texts), truncate, chat)
        return lines.generate(prompts, partial(self._decode, watch=watch), batch_size)

    def generate_tokens(
        self, inputs: Iterable[Sequence[int]], *, batch_size: int = 32, **settings: object
    ) -> list[list[int]]:
        """As `generate`, from token ids to new token ids. It needs no tokenizer.

        Rows may be of unequal length, or padded with the config's pad id.
        """
        lines = Lines(self.config, self.settings.overridden(**settings), None)
        results = lines.generate(lines.read_ids(inputs), self._decode, batch_size)
        return [result.tokens for result in results]

    def _decode(
        self,
        requests: list[Request],
        settings: GenerationSettings,
        watch: Callable[[list[int]], None] | None = None,
    ) -> list[list[int]]:
        require_memory_for_batch(self.config, settings, requests, self._dtype)
        with self._backend.running(self._dtype):
            return decode(self._backend, self.model, requests, settings, watch)

    def _encode(self, texts: str | Sequence[Text], truncate: bool | None) -> list[Encoding]:
        tokenizer, longest = self._require_tokenizer(), self.config.max_len
        limit = None
        if truncate or (truncate is None and tokenizer.trained_length):
            limit = min(tokenizer.trained_length or longest, longest)
        texts = [texts] if isinstance(texts, str) else texts
        return encode_texts(self.config, tokenizer, texts, limit)

    def _arguments(self, encodings: Sequence[Encoding]) -> dict[str, Array]:
        reads_twice = self.config.num_labels and len(self.config.stacks) == 2
        start = self.settings.decoder_start_token_id if reads_twice else None
        return self._backend.arrays(input_batch(self.config, encodings, start).arguments)

    def _run_head(self, encodings: list[Encoding], batch_size: int) -> list[HostArray]:
        """Texts of like length share a batch, which saves padding."""
        require_at_least(1, batch_size=batch_size)
        order = sorted(range(len(encodings)), key=lambda index: len(encodings[index].ids))
        logits: dict[int, HostArray] = {}
        with self._backend.running(self._dtype):
            for first in range(0, len(order), batch_size):
                batch = order[first : first + batch_size]
                output = self.model(**self._arguments([encodings[index] for index in batch]))
                logits |= zip(batch, self._backend.numpy(output), strict=True)
        return [logits[index] for index in range(len(order))]

    def _require_head(self, method: str, *tasks: str) -> None:
        if self.config.task_head not in tasks:
            raise InputError(
                f"{method} needs a task_head of {' or '.join(map(repr, tasks))}, "
                f"but this model's is {self.config.task_head!r}"
            )

    def _weights(self) -> Mapping[str, Weight]:
        return self._read_weights() if self._read_weights else self.model.to_weights()

    def _require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError("this model has no tokenizer, so it cannot read text")
        return self.tokenizer


def load(
    model: ModelName,
    impl: str = "torch",
    *,
    dtype: str | None = None,
    device: str = "cpu",
    optimize: bool = True,
    overrides: Mapping[str, object] | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> LoadedModel:
    """Load a checkpoint folder or a Hugging Face model. A bare config gets random weights.

    With `optimize=False`, `.model` is the readable `Transformer`, which can be traced and trained.
    `dtype` is float32 unless float64 is stored. With "bfloat16" the tuned linear maps multiply in
    that, and all else stays float32.
    """
    backend = get_backend(impl, device)
    return load_source(
        resolve(locate(model, revision, subfolder), overrides), backend, dtype, optimize
    )


def load_source(
    source: Source, backend: Backend, dtype: str | None = None, optimize: bool = True
) -> LoadedModel:
    """As `load`, for a model that has been found already."""
    if dtype == "bfloat16" and (backend.name == "numpy" or not optimize):
        raise InputError("dtype bfloat16 is for the tuned PyTorch and Flax models only")
    if dtype is None:
        dtype = source.dtype
    dtype = dtype if dtype == "bfloat16" else check_dtype(dtype)
    held = "float32" if dtype == "bfloat16" else dtype
    # Stored weights are read a tensor at a time, and random ones are all made first.
    require_memory(
        bytes_to_load(source.config, held, backend.name, copies=1 if source.checkpoint else 2)
    )
    weights = partial(source.weights, held)
    if not optimize:  # read now, since a model that is trained may outlast its files
        with suppress(InputError):  # which should stop nothing but saving
            source.origin()
    config, tokenizer = source.config, source.tokenizer
    return LoadedModel(
        backend, config, weights, tokenizer, source.settings, dtype, optimize, source.origin
    )
