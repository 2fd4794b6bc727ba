"""What a model family must say about its checkpoints, and the help that it gets in saying it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, ClassVar

from triptych.models.checkpoints.equivalence import spelled_out
from triptych.models.checkpoints.files import Files
from triptych.models.checkpoints.location import Location, Part
from triptych.models.checkpoints.tying import HEAD, SOURCE, TARGET, tied_to, tying_that_holds
from triptych_specs.config import Activation, TransformerConfig
from triptych_specs.errors import InputError

if TYPE_CHECKING:
    from triptych.models.checkpoints.tensors import Stored, TensorFile
    from triptych.models.generation.settings import GenerationSettings

Table = Mapping[str, Any]

_BAD_VALUE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_FIXED_FOR_ALL: dict[str, Any] = {
    "auto_map": None,
    "quantization_config": None,
    "pruned_heads": {},
    "per_layer_config": {},
}
_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate"], "gelu_tanh"),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_python_tanh"], "gelu_tanh"),
    **dict.fromkeys(["silu", "swish"], "silu"),
}


class Family(ABC):
    """One kind of checkpoint, made from its config.json."""

    architecture: ClassVar[str] = ""  # transformers' class, for a model trained from scratch
    starts_with: ClassVar[tuple[str, ...]] = (
        "bos",
        "pad",
    )  # a target, unless settings name a token

    fields: ClassVar[dict[str, str]] = {}  # our fields that a key holds as they are, and their keys
    defaults: ClassVar[dict[str, Any]] = {}  # for keys that config.json may leave out
    aliases: ClassVar[dict[str, str]] = {}  # other spellings of keys
    fixed: ClassVar[dict[str, Any]] = {}  # keys for which we can honour one value only

    prefix: ClassVar[str] = ""  # a pattern that stored names may or may not start with
    names: ClassVar[dict[str, str]] = {}  # patterns that turn our names into theirs, in order
    shared_table: ClassVar[str | None] = None  # a name for the token table of both stacks
    tying: ClassVar[str | None] = None  # the `tie_embeddings` that holds unless the tensors differ

    def __init__(self, table: Table) -> None:
        self.written = table
        # As in transformers, an alias wins over the key that it stands for.
        renamed = {key: table[alias] for alias, key in self.aliases.items() if alias in table}
        self.table = {**self.defaults, **table, **renamed}
        for key, value in (_FIXED_FOR_ALL | self.fixed).items():
            if self.table.get(key) not in (value, None):
                raise unsupported(key, self.table[key])
        try:
            self.config = self.read_config(self.table)
        except InputError as error:
            raise InputError(f"config.json: {str(error).removeprefix('config.json ')}") from None
        except KeyError as error:
            raise InputError(f"config.json lacks {error.args[0]}") from None
        except _BAD_VALUE:
            raise InputError(f"config.json: {self._first_bad_value()}") from None

    @abstractmethod
    def read_config(self, table: Table) -> TransformerConfig:
        """Our config, from config.json alone."""

    @classmethod
    def write_config(cls, config: TransformerConfig) -> dict[str, Any]:
        """The keys that come nearest to our config. Reading them back shows how near that is."""
        values = spelled_out(config)
        return {key: values[field] for field, key in cls.fields.items()}

    def copied(self, table: Table) -> dict[str, Any]:
        return {field: table[key] for field, key in self.fields.items()}

    def stored_name(self, name: str) -> str:
        return rename(name, self.names)

    def locate(self, name: str) -> Location:
        """Where the weight that we call `name` is stored."""
        # A tied table may be stored under the name of any of its uses.
        tied = [self.stored_name(use) for use in tied_to(name, self.config, self._tying)]
        if self.shared_table and (name in (SOURCE, TARGET) or (name == HEAD and tied)):
            tied.insert(0, self.shared_table)
        return Location((self.stored_name(name), *tied), transposed=is_matrix(name))

    def unprefixed(self, stored_names: Iterable[str]) -> dict[str, str]:
        """The stored names, by the names that `locate` uses."""
        return {re.sub(f"^({self.prefix})", "", name): name for name in stored_names}

    def find(self, name: str, tensors: "TensorFile") -> str | None:
        """The stored name of one of our weights."""
        stored = self.unprefixed(tensors.shapes)
        return next((stored[x] for x in self.locate(name).names if x in stored), None)

    def refine(self, tensors: "TensorFile") -> TransformerConfig:
        """The config, corrected by what only the stored tensors can tell."""

        def differ(*uses: str) -> bool:
            first, second = (self.find(use, tensors) for use in uses)
            return first is not None and second is not None and not tensors.equal(first, second)

        return self.config.replace(
            tie_embeddings=tying_that_holds(self.config, self._tying, differ)
        )

    def with_tensors_for(self, wanted: TransformerConfig) -> TransformerConfig:
        """The config that `refine` would give, if the tensors were those of `wanted`."""
        return self.config

    def stand_ins(self) -> "dict[str, Stored]":
        """The tensors that transformers asks for, and that our model has no use for."""
        return {}

    @property
    def has_shared_table(self) -> bool:
        return self.shared_table is not None

    def generation_settings(self, files: Files) -> "GenerationSettings":
        from triptych.models.generation.settings import from_transformers

        table = files.json("generation_config.json")
        if table is None:  # older checkpoints keep them in config.json, where no default applies
            table = dict(self.written)
            if table.get("force_bos_token_to_be_generated"):
                table["forced_bos_token_id"] = table.get("bos_token_id")
        settings = from_transformers(table)
        if settings.decoder_start_token_id is None:
            return settings.replace(decoder_start_token_id=self.table.get("decoder_start_token_id"))
        return settings

    @property
    def _tying(self) -> str:
        return self.tying or self.config.tie_embeddings

    def _first_bad_value(self) -> str:
        """Families do arithmetic on values before our config can check them."""
        for key, value in self.table.items():
            with suppress(*_BAD_VALUE):
                without = {name: each for name, each in self.table.items() if name != key}
                self.read_config(self.defaults | without)
                return f"{key} cannot be {value!r:.80}"
        return "several of its values are of the wrong kind"


def unsupported(key: str, value: object) -> InputError:
    return InputError(f"config.json sets {key} to {value!r:.80}, which is unsupported")


def activation(name: object) -> Activation:
    """Our name for one of transformers' activations."""
    if str(name) not in _ACTIVATIONS:
        raise InputError(f"the activation {name!r} is not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[str(name)]


def activation_name(config: TransformerConfig) -> str:
    """transformers' name for our activation."""
    return "gelu_pytorch_tanh" if config.activation == "gelu_tanh" else config.activation


def rename(name: str, rules: Mapping[str, str]) -> str:
    """Apply each regular expression's replacement, in order."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def is_matrix(name: str) -> bool:
    """Whether one of our names is that of a linear map's matrix."""
    return name.endswith(".weight") and not re.search(r"\.embedding\.|norm\.|relative_bias", name)


def part_of_qkv(name: str) -> Part | None:
    """For a weight or bias of the queries, keys or values: its place among the three."""
    kinds, kind = ("query", "key", "value"), name.split(".")[-2]
    return Part(kinds.index(kind), 3) if kind in kinds else None
