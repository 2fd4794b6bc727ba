"""What a model family says about its checkpoints. Each statement serves reading and writing."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from triptych.models.checkpoints.equivalence import Fields, spelled_out
from triptych.models.checkpoints.files import Files
from triptych.models.checkpoints.heads import Head, read_head, task_in, write_head
from triptych.models.checkpoints.location import Location, Part
from triptych.models.checkpoints.tying import HEAD, SOURCE, TARGET, tied_to, tying_that_holds
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, first_few
from triptych_specs.shapes import Shape

if TYPE_CHECKING:
    from triptych.models.checkpoints.tensors import Stored, TensorFile
    from triptych.models.generation.settings import GenerationSettings

_BAD_VALUE = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_FIXED_FOR_ALL: Table = {"pruned_heads": {}, "per_layer_config": {}, "configuration_files": []}
_UNUSED_KINDS = {  # the first that matches
    "buffer": r"(position_ids|token_type_ids|(attn|attention)\.(masked_)?bias|final_logits_bias"
    r"|\.version|embed_positions\.weight|inv_freq|EncDecAttention\.relative_attention_bias.weight)$",
    "pooler": r"(^|\.)pooler\.",
    "vision model": r"(^|\.)(vision_tower|visual|multi_modal_projector)\.",
    "extra prediction layers": r"(^|\.)mtp\.",
    "task head": r"^(cls|lm_head)\.",
    "layer": r"(^|\.)(encoder|decoder|embeddings|h|layers?)\.",
}


@dataclass(frozen=True)
class Rule:
    """Keys of config.json that need more than copying, to become our fields and back."""

    read: Callable[[Table], Fields]
    write: Callable[[TransformerConfig], Table]


@dataclass(frozen=True)
class Packing:
    """Some weights of one module, stored side by side in one tensor."""

    stored: str  # the last part of its name, without "weight" or "bias"
    members: tuple[str, ...]
    groups: Callable[[TransformerConfig], int] = lambda _: 1

    def holds(self, stored_name: str) -> bool:
        return re.sub(r"[._](weight|bias)$", "", stored_name).endswith(f".{self.stored}")

    def part(self, name: str, config: TransformerConfig, shapes: Mapping[str, Shape]) -> Part:
        module, member, kind = name.rsplit(".", 2)
        # An override may have taken a member away.
        widths = tuple(shapes.get(f"{module}.{x}.{kind}", (0,))[-1] for x in self.members)
        return Part(self.members.index(member), widths, self.groups(config))


class Family:
    """One kind of checkpoint, made from its config.json. See docs/checkpoints.md."""

    architecture = ""  # transformers' class, for a model trained from scratch
    stem = ""  # what its other classes start with, if that differs
    heads: dict[str, Head] = {}  # by task
    starts_with: tuple[str, ...] = ("bos", "pad")  # a target, unless the settings name a token
    heads_divide_width = False  # whether transformers insists on it, whatever a head's size
    is_multimodal = False  # whether we read only the language model of it
    came_with_code = False  # whether it was published with an `auto_map` to its own classes

    # How config.json becomes our config, and back.
    defaults: Table = {}  # for keys that config.json may leave out
    aliases: dict[str, str] = {}  # other spellings of keys
    fixed: Table = {}  # keys for which we can honour one value only
    always: Fields = {}  # our fields that have one value in this family
    fields: dict[str, str] = {}  # our fields that a key holds as they are, and their keys
    rules: tuple[Rule, ...] = ()
    more_dropouts: tuple[str, ...] = ()  # keys for dropout in places where we have none

    # Where our weights are stored.
    prefix = ""  # what stored names may or may not start with
    names: dict[str, str] = {}  # patterns that turn our names into theirs, in order
    other_names: dict[str, str] = {}  # patterns that turn those into another spelling
    packings: tuple[Packing, ...] = ()
    input_first = "$^"  # a pattern for our matrices that are stored as (in, out)
    less_one = "$^"  # a pattern for our weights that are stored as w - 1
    shared_table: str | None = None  # a name for the token table of both stacks
    tying: str | None = None  # the `tie_embeddings` that holds unless the tensors differ

    def __init__(self, table: Table) -> None:
        self.written = table
        # As in transformers, an alias wins over the key that it stands for.
        renamed = {key: table[alias] for alias, key in self.aliases.items() if alias in table}
        self.table = self.defaults | table | renamed
        for key, value in (_FIXED_FOR_ALL | self.fixed).items():
            if self.table.get(key) not in (value, None):
                raise unsupported(key, self.table[key])
        if self._names_other_code():
            raise unsupported("auto_map", table["auto_map"])
        try:
            self.headless = self.read_config(self.table)
            self.config = self.headless.replace(**read_head(self.table, self.heads, self.headless))
        except InputError as error:
            problem = str(error).removeprefix("config.json ")
            if not self.table.keys() & set(re.findall(r"\w+", problem)):  # it has only our names
                keys = first_few(self._keys_at_fault())
                problem += f" (see {keys})" if keys else ""
            raise InputError(f"config.json: {problem}") from None
        except KeyError as error:
            raise InputError(f"config.json lacks {error.args[0]}") from None
        except _BAD_VALUE:
            raise InputError(f"config.json: {self._first_bad_value()}") from None

    def read_config(self, table: Table) -> TransformerConfig:
        """Our config, from config.json alone, and without a task head."""
        fields = self.always | {field: table[key] for field, key in self.fields.items()}
        for rule in self.rules:
            fields |= rule.read(table)
        return TransformerConfig(**fields | self.read(table))

    @classmethod
    def write_config(cls, config: TransformerConfig) -> Table:
        """The keys that come nearest to our config. Reading them back shows how near that is."""
        values = spelled_out(config)
        table: Table = {
            "architectures": [cls.architecture],
            **dict.fromkeys(cls.more_dropouts, 0.0),
        }
        table |= {key: values[field] for field, key in cls.fields.items()}
        for rule in cls.rules:
            table |= rule.write(config)
        table |= cls.write(config)
        stem = cls.stem or re.sub("For.*|(LMHead)?Model$", "", table["architectures"][0])
        return table | write_head(config, cls.heads, stem)

    def read(self, table: Table) -> Fields:
        """With `write`, a rule that is this family's alone."""
        return {}

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        return {}

    def stored_name(self, name: str) -> str:
        if name.startswith("head.") and (head := self.heads.get(self.config.task_head)):
            return rename(name, {r"head\.labels": head.labels, r"head\.pooler": head.pooler})
        return rename(name, self.names)

    def stored_names(self, name: str) -> tuple[str, ...]:
        """All that the weight that we call `name` may be stored as, the usual one first."""
        # A tied table may be stored under the name of any of its uses.
        tied = [self.stored_name(use) for use in tied_to(name, self.config, self._tying)]
        if self.shared_table and (name in (SOURCE, TARGET) or (name == HEAD and tied)):
            tied.insert(0, self.shared_table)
        usual = self.stored_name(name)
        return tuple(dict.fromkeys([usual, rename(usual, self.other_names), *tied]))

    def locate(self, name: str, config: TransformerConfig, shapes: Mapping[str, Shape]) -> Location:
        """Where one of the weights of a config is stored. `shapes` are those of all of them."""
        return self._location(name, self.stored_names(name), config, shapes)

    def unprefixed(self, stored_names: Iterable[str]) -> dict[str, str]:
        """The stored names, by the names that `locate` uses."""
        prefix = rf"^({re.escape(self.prefix)})?(language_model\.(model\.)?)?"
        return {re.sub(prefix, "", name): name for name in stored_names}

    def find(self, name: str, tensors: "TensorFile") -> str | None:
        """The stored name of one of our weights."""
        stored = self.unprefixed(tensors.shapes)
        return next((stored[x] for x in self.stored_names(name) if x in stored), None)

    def kind_of(self, stored_name: str) -> str:
        """What a tensor is, if none of our weights is read from it."""
        kinds = (kind for kind, pattern in _UNUSED_KINDS.items() if re.search(pattern, stored_name))
        return next(kinds, "task head")

    def refine(self, tensors: "TensorFile") -> TransformerConfig:
        """The config, corrected by what only the stored tensors can tell."""

        def differ(*uses: str) -> bool:
            first, second = (self.find(use, tensors) for use in uses)
            return first is not None and second is not None and not tensors.equal(first, second)

        config = self.config
        if config != self.headless and not self.find("head.labels.weight", tensors):
            has_output = config.has_encoder or self.find(HEAD, tensors)
            config = self.headless.replace(task_head="none" if has_output else "states")
        return config.replace(tie_embeddings=tying_that_holds(config, self._tying, differ))

    @property
    def left_out(self) -> list[str]:
        """The parts of the published model that ours does not run."""
        has_other_head = task_in(self.table) not in (None, *self.heads)
        return ["vision model"] * self.is_multimodal + ["task head"] * has_other_head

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
        settings = from_transformers(table, self.config.vocab_size("decoder"))
        if settings.decoder_start_token_id is None and self.config.has_encoder:
            return settings.replace(decoder_start_token_id=self.table.get("decoder_start_token_id"))
        return settings

    @property
    def _tying(self) -> str:
        return self.tying or self.config.tie_embeddings

    def _location(
        self,
        name: str,
        stored: tuple[str, ...],
        config: TransformerConfig,
        shapes: Mapping[str, Shape],
    ) -> Location:
        is_matrix = len(shapes[name]) == 2 and not re.search(r"\.embedding\.|relative_bias", name)
        packing = next((x for x in self.packings if x.holds(stored[0])), None)
        expert = re.search(r"\.experts\.(\d+)\.", name)
        return Location(
            stored,
            transposed=is_matrix and not re.search(self.input_first, name),
            part=packing.part(name, config, shapes) if packing else None,
            stacked=(int(expert[1]), config.num_experts)
            if expert and expert[0] not in stored[0]
            else None,
            offset=1 if re.search(self.less_one, name) else 0,
        )

    def _names_other_code(self) -> bool:
        """Code that we never run might be another model than the one that `model_type` names."""
        classes = self.table.get("auto_map") or {}
        if not isinstance(classes, dict):
            return True
        own = "." + self.architecture.partition("For")[0]
        named = [x for key, x in classes.items() if key.startswith(("AutoModel", "AutoConfig"))]
        return any(x and not (self.came_with_code and own in str(x)) for x in named)

    def _keys_at_fault(self) -> Iterator[str]:
        """Those without which the table could be read."""
        for key in self.table:
            with suppress(*_BAD_VALUE):
                without = {name: each for name, each in self.table.items() if name != key}
                table = self.defaults | without
                read_head(table, self.heads, self.read_config(table))
                yield key

    def _first_bad_value(self) -> str:
        """Families do arithmetic on values before our config can check them."""
        for key in self._keys_at_fault():
            return f"{key} cannot be {self.table[key]!r:.80}"
        numbers = (key for key, x in self.defaults.items() if isinstance(x, int | float))
        wrong = first_few(key for key in numbers if not isinstance(self.table[key], int | float))
        return f"several of its values are of the wrong kind: {wrong}".removesuffix(": ")


def unsupported(key: str, value: object) -> InputError:
    return InputError(f"config.json sets {key} to {value!r:.80}, which is unsupported")


def rename(name: str, rules: Mapping[str, str]) -> str:
    """Apply each regular expression's replacement, in order."""
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name
