"""How to generate. The names and meanings are those of transformers. See docs/generation.md."""

import json
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from triptych_specs.errors import InputError
from triptych_specs.validated import Validated

Tokens = tuple[NonNegativeInt, ...]


class GenerationSettings(Validated):
    num_beams: Annotated[int, Field(ge=1, le=256)] = 1
    length_penalty: Annotated[float, Field(ge=-50, le=50)] = 1.0
    early_stopping: bool | Literal["never"] = False

    # The first two count the prompt or start token too, and give way to the other two.
    min_length: NonNegativeInt = 0
    max_length: PositiveInt | None = None
    min_new_tokens: NonNegativeInt | None = None
    max_new_tokens: PositiveInt | None = None

    do_sample: bool = False
    temperature: PositiveFloat = 1.0
    top_k: NonNegativeInt = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed: NonNegativeInt = 0

    decoder_start_token_id: NonNegativeInt | None = None
    eos_token_ids: Tokens = ()
    forced_bos_token_id: NonNegativeInt | None = None
    forced_eos_token_id: NonNegativeInt | None = None
    no_repeat_ngram_size: NonNegativeInt = 0
    repetition_penalty: PositiveFloat = 1.0
    bad_words_ids: tuple[Annotated[Tokens, Field(min_length=1)], ...] = ()
    suppress_tokens: Tokens = ()
    renormalize_logits: bool = False

    # A checkpoint's settings that we cannot honour, as (name, value in JSON). They are kept, and
    # stop generation until the caller overrides them.
    unsupported: tuple[tuple[str, str], ...] = ()
    # A caller's max_new_tokens must fit in the context. A checkpoint's own is only a bound.
    needs_room_for_all: Annotated[bool, Field(exclude=True)] = False

    @field_validator(
        "eos_token_ids", "bad_words_ids", "suppress_tokens", "unsupported", mode="before"
    )
    @classmethod
    def _lists_to_tuples(cls, value: object) -> object:
        if isinstance(value, list | tuple):
            return tuple(map(cls._lists_to_tuples, value))
        return value

    def overridden(self, **changes: object) -> Self:
        """These settings with a caller's on top.

        None leaves a setting as it is, except that it switches off a forced token or a setting
        that we lack.
        """
        if "eos_token_id" in changes:
            changes["eos_token_ids"] = _as_list(changes.pop("eos_token_id"))
        switched_off = {key: changes.pop(key) for key in _UNSUPPORTED if key in changes}
        for key, value in switched_off.items():
            if value not in (None, _UNSUPPORTED[key]):
                raise InputError(f"the generation setting {key} = {value!r} is unsupported")
        self.replace(**{key: 0 for key in changes if key not in type(self).model_fields})
        changes = {k: v for k, v in changes.items() if v is not None or k.startswith("forced_")}
        implied: dict[str, object] = {}
        if changes.keys() & {"temperature", "top_k", "top_p"}:
            implied["do_sample"] = True
        elif changes.get("num_beams", 1) != 1:
            implied["do_sample"] = False
        if (implied | changes).get("do_sample"):
            implied["num_beams"] = 1
        for bound in ("min", "max"):
            if f"{bound}_length" in changes:
                implied[f"{bound}_new_tokens"] = None
        if changes.keys() & {"max_new_tokens", "max_length"}:
            implied["needs_room_for_all"] = "max_new_tokens" in changes
        settings = self.replace(**(implied | changes | {"unsupported": ()}))
        for key, value in self.unsupported:
            if key not in switched_off | implied | changes and settings._is_affected_by(key):
                how = "none switches it off" if key in _UNSUPPORTED else "give another value"
                raise InputError(
                    f"the checkpoint's generation setting {key} = {value} is unsupported: override "
                    f"it, as in --setting {key}=VALUE ({how})"
                )
        if settings.do_sample and settings.num_beams > 1:
            raise InputError(f"sampling takes one beam, but num_beams is {settings.num_beams}")
        return settings

    def _is_affected_by(self, key: str) -> bool:
        if key in _FOR_SAMPLING:
            return self.do_sample
        if key == "penalty_alpha":
            return self.num_beams == 1 and not self.do_sample
        return self.num_beams > 1 or key not in _FOR_BEAMS


# Settings of transformers that change the result and that we lack, each with its neutral value.
_UNSUPPORTED: dict[str, object] = {
    "begin_suppress_tokens": [],
    "constraints": [],
    "diversity_penalty": 0,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_decoder_ids": [],
    "guidance_scale": 1,
    "max_time": None,
    "min_p": 0,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "sequence_bias": [],
    "stop_strings": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
_FOR_SAMPLING = {
    *("temperature", "top_k", "top_p"),
    *("epsilon_cutoff", "eta_cutoff", "min_p", "top_h", "typical_p"),
}
_FOR_BEAMS = {"diversity_penalty", "early_stopping", "length_penalty", "num_beam_groups"}


def from_transformers(table: Mapping[str, object], vocab_size: int) -> GenerationSettings:
    """The settings in a generation_config.json, or in an older config.json."""
    table = {key: value for key, value in table.items() if value not in (None, [], {})}
    # A negative id is a way of saying "none".
    starts = (table.get(f"{role}_token_id") for role in ("decoder_start", "bos"))
    table["decoder_start_token_id"] = next(filter(_is_token, starts), None)
    table["eos_token_ids"] = list(filter(_is_token, _as_list(table.get("eos_token_id"))))
    suppressed = _as_list(table.get("suppress_tokens"))  # some cannot be generated anyway
    table["suppress_tokens"] = [x for x in suppressed if type(x) is not int or 0 <= x < vocab_size]
    if len(forced := _as_list(table.get("forced_eos_token_id"))) == 1:
        table["forced_eos_token_id"] = forced[0]
    if table.get("do_sample"):
        table.setdefault("top_k", 50)  # what its author saw in transformers
    elif table.get("temperature") == 0:  # a way of saying "greedy"
        del table["temperature"]
    unsupported = [
        key for key, neutral in _UNSUPPORTED.items() if table.get(key, neutral) != neutral
    ]
    fields: dict[str, Any] = {}
    for key in GenerationSettings.model_fields:
        if key in table and key not in ("seed", "unsupported", "needs_room_for_all"):
            try:
                GenerationSettings().replace(**{key: table[key]})
                fields[key] = table[key]
            except InputError:
                unsupported.append(key)
    kept = tuple((key, json.dumps(table[key])) for key in unsupported)
    return GenerationSettings(**fields, unsupported=kept)


def to_transformers(settings: GenerationSettings) -> dict[str, object]:
    """The inverse of `from_transformers`."""
    table = settings.model_dump(exclude_defaults=True, exclude={"seed", "unsupported"})
    if ends := table.pop("eos_token_ids", None):
        table["eos_token_id"] = ends if len(ends) > 1 else ends[0]
    if settings.do_sample:
        table["top_k"] = settings.top_k  # its default there is 50
    return table | {key: json.loads(value) for key, value in settings.unsupported}


def _is_token(value: object) -> bool:
    return value is not None and not (isinstance(value, int) and value < 0)


def _as_list(ids: object) -> Sequence[object]:
    """transformers takes no end token, one, or a list."""
    return [] if ids is None else ids if isinstance(ids, list | tuple) else [ids]
