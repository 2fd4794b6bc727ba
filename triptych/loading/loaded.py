"""A model with its tokenizer and generation settings, ready to run on text."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self

from triptych.generation.decoding import decode
from triptych.generation.lines import Generated, Lines
from triptych.generation.request import Request
from triptych.generation.room import require_room
from triptych.generation.settings import GenerationSettings
from triptych.loading.sources import ModelName, Source, resolve
from triptych.loading.text_batches import Text, input_batch
from triptych.running.backends import Backend, get_backend
from triptych.sizing.needs import bytes_to_hold
from triptych.system.memory import require_memory
from triptych.text.tokenization import Tokenizer
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError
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
    ) -> None:
        self.config, self.tokenizer = config, tokenizer
        self._backend, self._read_settings = backend, settings
        self._dtype = "float32" if dtype == "bfloat16" else dtype
        with backend.running(self._dtype):
            self.model = backend.build(config, weights())
            # A tuned model cannot hand its weights back, so `save` reads them again.
            self._weights = weights if optimize else self.model.to_weights
            if optimize:
                products = dtype if dtype == "bfloat16" else None
                self.model = backend.module("fast").FastTransformer(self.model, products)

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
        return cls(backend, config, lambda: weights, tokenizer, lambda: settings, dtype)

    @cached_property
    def settings(self) -> GenerationSettings:
        """Read on first use: one that we cannot honour should stop nothing but generation."""
        return self._read_settings()

    def tokenize(self, texts: str | Sequence[Text]) -> dict[str, Any]:
        """Keyword arguments for `self.model`, from texts or from pairs of texts.

        An encoder-decoder's `tgt` is still to be added.
        """
        texts = [texts] if isinstance(texts, str) else texts
        arguments = input_batch(self.config, self._require_tokenizer(), texts).arguments
        with self._backend.running(self._dtype):
            return self._backend.arrays(arguments)

    def generate(self, texts: str | Iterable[str], **options: Any) -> list[str]:
        """The new text for each input, in order. Takes the options of `stream`."""
        return [result.text for result in self.stream(texts, **options)]

    def stream(
        self,
        texts: str | Iterable[str],
        *,
        batch_size: int = 32,
        truncate: bool = False,
        **settings: Any,
    ) -> Iterator[Generated]:
        """Each input's `text` and `tokens`, in order, reading only a few batches ahead.

        `settings`, such as `num_beams` or `max_new_tokens`, override the checkpoint's.
        """
        lines = Lines(self.config, self.settings.overridden(**settings), self._require_tokenizer())
        texts = [texts] if isinstance(texts, str) else texts
        return lines.generate(lines.read(texts, truncate), self._decode, batch_size)

    def generate_tokens(
        self, inputs: Iterable[Sequence[int]], *, batch_size: int = 32, **settings: Any
    ) -> list[list[int]]:
        """As `generate`, from token ids to new token ids. It needs no tokenizer.

        Rows may be of unequal length, or padded with the config's pad id.
        """
        lines = Lines(self.config, self.settings.overridden(**settings), None)
        results = lines.generate(lines.read_ids(inputs), self._decode, batch_size)
        return [result.tokens for result in results]

    def _decode(self, requests: list[Request], settings: GenerationSettings) -> list[list[int]]:
        require_room(self.config, settings, requests, self._dtype)
        with self._backend.running(self._dtype):
            make_cache = partial(self._backend.module("cache").Cache, self.model)
            return decode(make_cache, requests, settings)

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
    overrides: Mapping[str, Any] | None = None,
) -> LoadedModel:
    """Load a checkpoint folder or a Hugging Face model. A bare config gets random weights.

    With `optimize=False`, `.model` is the readable `Transformer`, which can be traced and trained.
    `dtype` is float32 unless float64 is stored. With "bfloat16" the tuned linear maps multiply in
    that, and all else stays float32.
    """
    backend = get_backend(impl, device)
    return load_source(resolve(model, overrides), backend, dtype, optimize)


def load_source(
    source: Source, backend: Backend, dtype: str | None = None, optimize: bool = True
) -> LoadedModel:
    """As `load`, for a model that has been found already."""
    if dtype == "bfloat16" and (backend.name == "numpy" or not optimize):
        raise InputError("dtype bfloat16 is for the tuned PyTorch and Flax models only")
    if dtype is None:
        dtype = "float64" if source.checkpoint and source.checkpoint.is_float64 else "float32"
    dtype = dtype if dtype == "bfloat16" else check_dtype(dtype)
    held = "float32" if dtype == "bfloat16" else dtype
    # Stored weights are read a tensor at a time, and random ones are all made first.
    require_memory(bytes_to_hold(source.config, held, copies=1 if source.checkpoint else 2))
    weights = partial(source.weights, held)
    return LoadedModel(
        backend, source.config, weights, source.tokenizer, source.settings, dtype, optimize
    )
