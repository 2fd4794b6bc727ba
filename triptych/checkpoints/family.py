"""What a model family must say about its checkpoints, and the help that it gets in saying it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from triptych.checkpoints.files import Files
from triptych_specs.config import Activation, TransformerConfig
from triptych_specs.errors import InputError

if TYPE_CHECKING:
    from triptych.checkpoints.tensors import Stored
    from triptych.generation.settings import GenerationSettings
    from triptych.text.tokenization import Tokenizer

_FIXED_FOR_ALL: dict[str, Any] = {"auto_map": None, "quantization_config": None, "pruned_heads": {}}
_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class Location:
    """Where one of our weights is stored, and in what form."""

    names: tuple[str, ...]  # the first that is present is read
    transposed: bool = False  # stored as (out, in)
    third: int | None = None  # which third of a packed Q/K/V tensor
    tied: bool = False  # all the names that are present must hold the same values
    optional: bool = False  # zeros if absent


class Family(ABC):
    """One kind of checkpoint, made from its config.json."""

    prefix: ClassVar[str] = ""  # which stored names may or may not start with
    defaults: ClassVar[dict[str, Any]] = {}  # for keys that config.json may leave out
    fixed: ClassVar[dict[str, Any]] = {}  # keys for which we can honour one value only

    def __init__(self, table: Mapping[str, Any]) -> None:
        self.table = {**self.defaults, **table}
        for key, value in (_FIXED_FOR_ALL | self.fixed).items():
            if self.table.get(key) not in (value, None):
                raise InputError(f"config.json sets {key} to {table[key]!r}, which is unsupported")
        try:
            self.config = self.read_config(self.table)
        except InputError as error:
            raise InputError(f"config.json: {error}") from None

    @abstractmethod
    def read_config(self, table: Mapping[str, Any]) -> TransformerConfig:
        """Our config, from config.json alone."""

    @abstractmethod
    def locate(self, name: str) -> Location:
        """Where the weight that we call `name` is stored."""

    def refine(self, read: Callable[[str], "Stored | None"]) -> TransformerConfig:
        """The config, corrected by what only the stored tensors can tell."""
        return self.config

    def tokenizer(self, files: Files) -> "Tokenizer | None":
        from triptych.text.tokenization import JsonTokenizer

        path = files.find("tokenizer.json")
        return None if path is None else JsonTokenizer.read(path)

    def generation_settings(self, files: Files) -> "GenerationSettings":
        from triptych.generation.settings import from_transformers

        # Older checkpoints keep them in config.json; the newer file replaces those altogether.
        newer = files.json("generation_config.json")
        return from_transformers(self.table if newer is None else newer)


def activation(name: object) -> Activation:
    """Our name for one of transformers' activations."""
    if str(name) not in _ACTIVATIONS:
        raise InputError(f"the activation {name!r} is not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[str(name)]


def rename(name: str, rules: Mapping[str, str]) -> str:
    """Apply each regular expression's replacement, in order."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def is_matrix(name: str) -> bool:
    """Whether one of our names is that of a linear map's matrix."""
    return name.endswith(".weight") and ".embedding." not in name and "norm." not in name
