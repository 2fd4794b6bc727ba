"""Writing a Hugging Face folder: a family's mapping, run backwards."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from triptych.models.checkpoints.choosing import Choice
from triptych.models.checkpoints.location import Location
from triptych.models.checkpoints.origin import Origin
from triptych.models.checkpoints.stored_weights import locations
from triptych.models.checkpoints.tensors import Stored, write_tensors
from triptych.models.checkpoints.tokenizer import hints_in
from triptych.models.checkpoints.tying import SOURCE, TABLES, tied_to
from triptych.models.generation.settings import GenerationSettings, to_transformers
from triptych.models.text.tokenization import Tokenizer
from triptych.models.text.tokenizer_files import TOKENIZER_FILES, publish
from triptych.system.atomic import current_file
from triptych.system.config_files import Table, write_json
from triptych_specs.errors import InputError
from triptych_specs.weights import Weight

FILE_NAMES = {"config.json", "model.safetensors", "generation_config.json", *TOKENIZER_FILES}

# Unlike a key in config.json, this does not survive transformers' own saving.
_METADATA = {"format": "pt", "exported_by": "triptych"}


def exported_files(folder: Path) -> set[str]:
    """The weights and the companions that an earlier export wrote here; none if there was none."""
    weights = current_file(folder, "model.safetensors")
    with suppress(OSError, SafetensorError), safe_open(weights, "np") as file:
        if (metadata := file.metadata() or {}).items() >= _METADATA.items():
            return {weights.name, *metadata.get("companions", "").splitlines()}
    return set()


def write_published(
    folder: Path,
    choice: Choice,
    weights: Iterable[tuple[str, Weight]],
    tokenizer: Tokenizer | None,
    settings: GenerationSettings,
    origin: Origin | None,
) -> None:
    """Fill an existing folder. The `weights` are those of the choice's config."""
    origin = origin or Origin()
    hints, with_types = hints_in(choice.family.table), choice.config.type_vocab_size > 1
    special = publish(tokenizer, folder, hints, with_types) if tokenizer else {}
    ids = _token_ids(choice, settings, special)
    tensors = _stored_tensors(choice, weights, origin)
    write_tensors(
        folder / "model.safetensors",
        tensors,
        _METADATA | {"companions": "\n".join(origin.companions)},
    )
    for name, content in origin.companions.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)

    # transformers computes in the dtype that config.json names, whatever the tensors have.
    is_double = any(tensor.dtype == np.float64 for tensor in tensors.values())
    dtype_keys = {"dtype", "torch_dtype"} & choice.table.keys() or {"dtype"}
    table = choice.table | dict.fromkeys(sorted(dtype_keys), "float64" if is_double else "float32")
    write_json(folder / "config.json", table if choice.is_original else table | ids)
    if choice.config.has_decoder:
        generation = to_transformers(settings.replace(decoder_start_token_id=None))
        known = {key: value for key, value in ids.items() if value is not None}
        # With a window of 1, transformers' cache keeps every key and attends to all of them.
        if choice.config.window == 1 or not (choice.is_original or table.get("use_cache", True)):
            known["use_cache"] = False
        if choice.is_original and not settings.eos_token_ids:
            known.pop("eos_token_id", None)
        write_json(folder / "generation_config.json", known | generation)


def _token_ids(choice: Choice, settings: GenerationSettings, special: Mapping[str, int]) -> Table:
    """The special tokens. Each is named, since a family's default may be outside the vocabulary."""
    config, start = choice.config, settings.decoder_start_token_id
    ids: Table = {role: special.get(role) for role in ("bos", "eos", "pad")}
    ids |= {x: choice.table[f"{x}_token_id"] for x in ids if f"{x}_token_id" in choice.table}
    if ends := settings.eos_token_ids:
        ids["eos"] = list(ends) if len(ends) > 1 else ends[0]
    if not config.has_encoder:
        ids["bos"] = ids["bos"] if start is None else start
    elif config.has_decoder:
        if config.task_head == "sequence" and not isinstance(ids["eos"], int):
            raise InputError(
                "transformers' head for an encoder and a decoder reads the end token, and this "
                "model does not name exactly one"
            )
        starts = [start, *(ids[role] for role in choice.family.starts_with)]
        ids["decoder_start"] = next((token for token in starts if token is not None), 0)
        if not choice.is_original:
            ids["forced_eos"] = settings.forced_eos_token_id
    return {f"{role}_token_id": token for role, token in ids.items()}


def _stored_tensors(
    choice: Choice, weights: Iterable[tuple[str, Weight]], origin: Origin
) -> dict[str, Stored]:
    names, tensors = _Names(choice, origin), dict[str, Stored]()
    places, kind_of = locations(choice.family, choice.config, names.original), choice.family.kind_of
    for name, weight in weights:
        if not np.isfinite(weight).all():
            raise InputError(f"{name} holds NaN or infinity")
        location = places[name]
        first, *copies = names.of(name, location)
        before = origin.carried.get(first)
        if before is not None and location.offset and _is_unchanged(weight, before, location):
            tensor = before
        else:
            if first not in tensors:
                tensors[first] = np.empty(location.stored_shape(weight.shape), weight.dtype)
            location.write(weight, tensors[first])
            tensor = tensors[first]
        tensors |= dict.fromkeys([first, *copies], tensor)

    stand_ins = choice.family.stand_ins().items()
    extra = {
        name: x for name, x in stand_ins if not choice.is_original or kind_of(name) == "buffer"
    }
    extra = {names.new(name): x.astype(weight.dtype) for name, x in extra.items()}
    extra |= {
        name: x for name, x in origin.carried.items() if kind_of(name) != "layer" or not x.size
    }
    extra |= {name: tensors[table] for name, table in origin.copies.items() if table in tensors}
    tensors = extra | tensors
    return {name: _narrowed(tensors.pop(name), origin.dtypes.get(name)) for name in list(tensors)}


class _Names:
    """Where to store each weight: wherever the original did, or else as transformers would."""

    def __init__(self, choice: Choice, origin: Origin) -> None:
        self._family, self._config = choice.family, choice.config
        self.original = self._family.unprefixed(origin.dtypes)
        prefixes = [whole.removesuffix(name) for name, whole in self.original.items()]
        is_bare = not self._config.has_decoder and not self._config.num_labels
        usual = "" if is_bare else self._family.prefix
        self._prefix = max(prefixes, key=len, default=usual)

    def new(self, name: str) -> str:
        return self._prefix + name

    def of(self, name: str, location: Location) -> list[str]:
        usual = location.names[0]
        is_outside = name.startswith(("output.", "head.")) and not usual.startswith("pooler.")
        new = usual if is_outside else self.new(usual)
        if name not in TABLES:
            return self._found(location.names) or [new]
        # A table may have a copy under each of its uses, and the encoder's under a shared name.
        family, config, shared = self._family, self._config, self._family.shared_table
        uses = [name, *tied_to(name, config, config.tie_embeddings)]
        others = {shared, *(family.stored_name(use) for use in TABLES if use not in uses)}
        found = self._found(x for use in uses for x in family.stored_names(use) if x not in others)
        if name != SOURCE or not shared or not family.has_shared_table:
            return found or [new]
        if config.shares_token_table or not config.has_decoder:
            return self._found([shared]) + found or [self.new(shared)]
        return [self.new(shared), *(found or [new])]

    def _found(self, names: Iterable[str]) -> list[str]:
        return [self.original[name] for name in names if name in self.original]


def _is_unchanged(weight: Weight, stored: Stored, location: Location) -> bool:
    return bool(np.array_equal(weight, stored.astype(weight.dtype) + location.offset))


def _narrowed(tensor: Stored, dtype: str | None) -> Stored:
    """In the dtype that it was published in, if that loses nothing."""
    if dtype is None or np.dtype(dtype).itemsize >= tensor.itemsize:
        return tensor
    with np.errstate(over="ignore"):
        narrow = tensor.astype(dtype)
    return narrow if np.array_equal(narrow, tensor) else tensor
