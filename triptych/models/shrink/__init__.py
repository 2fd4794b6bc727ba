"""`shrink`: a small random checkpoint that computes as a large one does, for testing a port."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.text import Text

from triptych.models import foreign
from triptych.models.checkpoints.choosing import choose_family
from triptych.models.checkpoints.files import Files
from triptych.models.checkpoints.quantised import QUANTISATION_KEYS
from triptych.models.save import replaceable_files
from triptych.models.shrink.layers import with_fewer_layers
from triptych.models.shrink.sizes import LONG, with_small_sizes
from triptych.models.shrink.weights import randomize
from triptych.models.sources import ModelName, find, resolve
from triptych.system.atomic import current_file, files_in, writing_files
from triptych.system.config_files import Table, read_table, write_json
from triptych.system.display import Displayable
from triptych.system.terminal import format_bytes, printable
from triptych_specs.errors import InputError, require_at_least

if TYPE_CHECKING:
    import torch

    from triptych.models.foreign import PreTrainedModel

LARGEST = 49_000_000  # bytes of weights
RECORD = "shrink.json"

_FILES = {"config.json", "model.safetensors", RECORD}
_DROPPED = (*QUANTISATION_KEYS, "auto_map", "transformers_weights", "_name_or_path")
# Published with all its experts in one tensor, which transformers would save one by one.
_STACKED = ("qwen3_5_moe",)
# How many heads, and whether they keep their size. Some models' code makes demands on either.
_ATTEMPTS = ((6, False), (12, False), (6, True))


@dataclass(frozen=True, repr=False)
class ShrinkResult(Displayable):
    folder: Path
    model_type: str
    parameters: int
    size: int  # in bytes
    changed: dict[str, tuple[object, object]]  # keys of config.json, before and after

    def to_dict(self) -> dict[str, object]:
        return asdict(self) | {"folder": str(self.folder)}

    def __rich__(self) -> RenderableType:
        lines = [
            f"Shrunk {self.model_type} to {self.folder}: {self.parameters:,} random parameters, "
            f"{format_bytes(self.size)}. Every setting is kept but these:"
        ]
        lines += [f"  {key}: {_brief(a)} -> {_brief(b)}" for key, (a, b) in self.changed.items()]
        return Text("\n".join(map(printable, lines)))


def shrink(
    model: ModelName, folder: str | os.PathLike[str], *, seed: int = 0, overwrite: bool = False
) -> ShrinkResult:
    """Write a small Hugging Face folder with a model's settings and random weights.

    Only the model's config.json is read. `overwrite` replaces an earlier result, and nothing else.
    """
    require_at_least(0, seed=seed)
    folder = Path(folder).expanduser()
    present = replaceable_files(
        folder, overwrite, "shrink", _FILES, lambda x: current_file(x, RECORD).is_file()
    )
    published = _published_config(model)
    failures = []
    for heads, keep_head in _ATTEMPTS:
        try:
            table = _shrunk(published, heads, keep_head)
            small = _random_model(table, seed)
            break
        except InputError as error:
            failures.append(error)
    else:
        raise InputError(f"cannot shrink {model!s:.200}: {failures[0]}")
    changed = _changes(published, table)
    with writing_files(folder, "config.json", present) as new:
        _save(small, table, new)
        write_json(new / RECORD, {"seed": int(seed), "changed": changed})
        size = sum((new / name).stat().st_size for name in files_in(new))
    return ShrinkResult(folder, small.config.model_type, small.num_parameters(), size, changed)


def _published_config(model: ModelName) -> Table:
    """A config of our own is written as `export` would write it."""
    if isinstance(model, str | os.PathLike):
        found = find(model)
        table = read_table(found.require("config.json") if isinstance(found, Files) else found)
        if table.keys() & {"model_type", "architectures"}:
            return table
    return choose_family(resolve(model, need_weights=False).config, None).table


def _shrunk(published: Table, heads: int, keep_head: bool) -> Table:
    table = _without_dropped(published)
    with foreign.attempt("read"):
        table = with_fewer_layers(
            with_small_sizes(table, foreign.read_config(table), heads, keep_head)
        )
    sizes = {name: 4 * x.numel() for name, x in foreign.build_empty(table).state_dict().items()}
    if sum(sizes.values()) > LARGEST:
        largest = max(sizes, key=sizes.__getitem__)
        raise InputError(
            f"it would still take {format_bytes(sum(sizes.values()))}, since some of its sizes "
            f"have names that are not known here. Its largest tensor is {largest}"
        )
    return table


def _without_dropped(table: Table) -> Table:
    kept = ((key, x) for key, x in table.items() if key not in _DROPPED)
    return {key: _without_dropped(x) if isinstance(x, dict) else x for key, x in kept}


def _random_model(table: Table, seed: int) -> "PreTrainedModel":
    model = foreign.build(table, seed=seed)
    with foreign.attempt("run"):
        randomize(model, seed)
    if _output(model).isnan().any():
        raise InputError("with random weights, its output holds NaN")
    return model


def _save(model: "PreTrainedModel", table: Table, folder: Path) -> None:
    """transformers gives the tensors their published names, and config.json keeps its spelling."""
    with foreign.attempt("save"):
        model.save_pretrained(folder, save_original_format=table.get("model_type") not in _STACKED)
    (folder / "generation_config.json").unlink(missing_ok=True)
    write_json(folder / "config.json", table)
    (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)
    if not _output(foreign.load(folder)).allclose(_output(model), rtol=1e-3, atol=1e-3):
        raise InputError("cannot shrink this model: transformers does not read back what it saves")


def _output(model: "PreTrainedModel") -> "torch.Tensor":
    import torch

    config, name = model.config, model.main_input_name
    ids = torch.arange(3, 3 + LONG)[None]
    if name == "pixel_values" and hasattr(config, "image_size"):
        inputs = {name: torch.ones(1, config.num_channels, config.image_size, config.image_size)}
    elif name == "input_features" and hasattr(config, "max_source_positions"):
        inputs = {name: torch.ones(1, config.num_mel_bins, 2 * config.max_source_positions)}
    elif name == "input_ids":
        inputs = {name: ids}
    else:
        raise InputError(f"it reads {name}, and no such input can be made up to try it on")
    inputs |= {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
    with foreign.attempt("run"), torch.no_grad():
        return model(**inputs, **{"use_cache": False} if name == "input_ids" else {})[0]


def _changes(before: Table, after: Table, path: str = "") -> dict[str, tuple[object, object]]:
    changes: dict[str, tuple[object, object]] = {}
    for key in before | after:
        old, new = before.get(key), after.get(key)
        if isinstance(old, dict) and isinstance(new, dict):
            changes |= _changes(old, new, f"{path}{key}.")
        elif old != new:
            changes[path + key] = old, new
    return changes


def _brief(value: object) -> str:
    if isinstance(value, list | dict) and len(str(value)) > 40:
        return f"{len(value)} entries"
    return "not set" if value is None else f"{value!s:.60}"
