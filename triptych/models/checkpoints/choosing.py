"""The family that can express a config: each writes a config.json, which is then read back."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from triptych.models.checkpoints.equivalence import differences, nearest
from triptych.models.checkpoints.families import FAMILIES, family_of
from triptych.models.checkpoints.family import Family
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, first_few

_ABOUT_OTHER_FILES = ("auto_map", "transformers_weights")


@dataclass(frozen=True)
class Choice:
    table: Table  # config.json
    family: Family
    config: TransformerConfig  # as it will be stored
    obstacles: dict[str, tuple[object, object]]  # fields, with our value and the family's
    is_original: bool


def choose_family(config: TransformerConfig, original: Table | None) -> Choice:
    """The `original` config.json if it can stay, or else the family that changes least."""
    if original is not None:
        with suppress(InputError):
            # A head that is not run is carried along, so its class stays too.
            carries_head = family_of(original).config.num_labels and not config.num_labels
            aside = {"architectures": original["architectures"]} if carries_head else {}
            # A tied output layer has no weights that a model without it could lack.
            is_tied = config.ties_output and not config.output_bias
            is_whole = is_tied and config.task_head == "states"
            whole = config.replace(task_head="none") if is_whole else config
            choice = _try(whole, partial(_amended, original | dict.fromkeys(aside)), True)
            if not choice.obstacles:
                return replace(choice, table=choice.table | aside)
    choices = list(_choices(config))
    if not choices:
        raise InputError("no Hugging Face family can express these sizes of d_model and head_size")
    best = min(choices, key=lambda x: (len(x.obstacles), len(differences(config, x.config))))
    if best.obstacles:
        raise InputError(_why_not(best, choices))
    return best


def _choices(config: TransformerConfig) -> Iterator[Choice]:
    for kind, model_type in {kind: name for name, kind in FAMILIES.items()}.items():
        if kind.architecture and not (
            kind.heads_divide_width and config.d_model % config.num_heads
        ):
            with suppress(InputError):  # it has another stack, or cannot have these sizes
                choice = _try(config, partial(_new, kind, model_type), is_original=False)
                if choice.family.config.stacks == config.stacks:
                    yield choice


def _try(config: TransformerConfig, write: partial[Table], is_original: bool) -> Choice:
    stored = nearest(config, family_of(write(config)).with_tensors_for(config))
    table = write(stored)
    family = family_of(table)
    obstacles = differences(stored, family.with_tensors_for(stored))
    return Choice(table, family, stored, obstacles, is_original)


def _new(kind: type[Family], model_type: str, config: TransformerConfig) -> Table:
    return {"model_type": model_type} | kind.write_config(config)


def _amended(table: Table, config: TransformerConfig) -> Table:
    """A config.json, with the keys changed that overrides have made untrue."""
    family = family_of(table)
    before, after = family.write_config(family.config), family.write_config(config)
    changed = {key: value for key, value in after.items() if before.get(key) != value}
    if config.dropout == 0 != family.config.dropout:
        changed |= dict.fromkeys(family.more_dropouts, 0.0)
    kept = {key: value for key, value in table.items() if key not in _ABOUT_OTHER_FILES}
    return kept | {"model_type": family.table["model_type"]} | changed  # early BERTs name none


def _why_not(best: Choice, choices: list[Choice]) -> str:
    """Names the fields that stop every family or, if none does, those that stop the nearest."""
    of_all = [key for key in best.obstacles if all(key in x.obstacles for x in choices)]
    ours, theirs = (
        first_few(f"{key} = {best.obstacles[key][side]!r}" for key in of_all or best.obstacles)
        for side in (0, 1)
    )
    return (
        f"no Hugging Face family can express {ours} together with the rest of this model: "
        f"the nearest, {best.table['model_type']}, has {theirs}"
    )
