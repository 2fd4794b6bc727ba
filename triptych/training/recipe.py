"""A recipe: the model's sizes and every setting that decides what a run learns."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from triptych.models.generation.settings import GenerationSettings
from triptych.models.sources import ModelName, load_config
from triptych.system.config_files import make_config, read_table, with_nones
from triptych.training.subwords import PAD_ID, SMALLEST_VOCABULARY
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, did_you_mean
from triptych_specs.training import StepSettings
from triptych_specs.validated import Validated

RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}

MOST_BATCH_TOKENS = 16_000_000

Fraction = Annotated[float, Field(ge=0, lt=1)]

_FROM_THE_TOKENIZER = ("src_vocab_size", "tgt_vocab_size", "src_pad_id", "tgt_pad_id")
_MAY_CHANGE_ON_RESUMING = (
    "steps",
    "learning_rate",
    "clip_norm",
    "balancing_weight",
    "micro_batches",
    "validate_every",
    "checkpoint_every",
    "num_beams",
    "length_penalty",
)


class Recipe(Validated):
    """The defaults are the paper's, where it gives one. docs/training.md explains each key."""

    model: dict[str, Any] = Field(default_factory=dict)  # fields of TransformerConfig

    vocab_size: Annotated[int, Field(ge=SMALLEST_VOCABULARY, le=1_000_000)] = 37_000
    longest_sentence: Annotated[int, Field(ge=2)] = 128
    context_length: Annotated[int, Field(ge=2)] = 1024
    validation_bytes: PositiveInt = 100_000
    batch_tokens: Annotated[int, Field(ge=1, le=MOST_BATCH_TOKENS)] = 25_000
    micro_batches: PositiveInt = StepSettings.micro_batches

    steps: PositiveInt = 100_000
    learning_rate: PositiveFloat = 7e-4
    warmup_steps: PositiveInt = 4000
    schedule: Literal["inverse_sqrt", "linear"] = "inverse_sqrt"
    label_smoothing: Fraction = StepSettings.label_smoothing
    beta1: Fraction = StepSettings.beta1
    beta2: Fraction = StepSettings.beta2
    epsilon: PositiveFloat = StepSettings.epsilon
    weight_decay: NonNegativeFloat = StepSettings.weight_decay
    clip_norm: PositiveFloat | None = StepSettings.clip_norm
    balancing_weight: NonNegativeFloat = 0.01  # Switch Transformers'
    init_scale: PositiveFloat = 1.0
    seed: NonNegativeInt = 0
    dtype: Literal["float32", "float64"] = "float32"

    validate_every: PositiveInt = 1000
    checkpoint_every: PositiveInt = 1000
    num_beams: PositiveInt = 4
    length_penalty: float = 1.0

    def rate(self, step: int) -> float:
        """The learning rate of update number `step`, from 1. It peaks when the warm-up ends."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        if self.schedule == "inverse_sqrt":  # equation 3
            return self.learning_rate * math.sqrt(self.warmup_steps / step)
        return self.learning_rate * (self.steps + 1 - step) / (self.steps + 1 - self.warmup_steps)

    def step_settings(self) -> StepSettings:
        return StepSettings(**{key: getattr(self, key) for key in StepSettings.__annotations__})

    def config(self, vocab_size: int | None = None) -> TransformerConfig:
        """The model, for the vocabulary that was learned. A pretrained one has its own."""
        size = vocab_size or self.vocab_size
        vocabulary = zip(_FROM_THE_TOKENIZER, (size, size, PAD_ID, PAD_ID), strict=True)
        return make_config(dict(vocabulary) | self.model)


def make_recipe(
    base: str | os.PathLike[str] | Recipe,
    model: ModelName | None,
    overrides: Mapping[str, Any],
    pretrained: bool = False,
) -> Recipe:
    """A shipped recipe or a file, with another model if given, and keys of either overridden.

    A `pretrained` model keeps its vocabulary. Any other gets that of the tokenizer to be learned.
    """
    fields = dict(base if isinstance(base, Recipe) else _read(base))
    if model is not None:
        left_out = set() if pretrained else set(_FROM_THE_TOKENIZER)
        fields["model"] = load_config(model).model_dump(exclude=left_out)
    of_model = {key: overrides[key] for key in overrides if key in TransformerConfig.model_fields}
    for key in overrides.keys() - of_model.keys() - (Recipe.model_fields.keys() - {"model"}):
        hint = did_you_mean(key, [*Recipe.model_fields, *TransformerConfig.model_fields])
        raise InputError(f"unknown key {key!r}{hint}")
    fields |= {key: overrides[key] for key in overrides if key not in of_model}
    recipe = Recipe(**with_nones(Recipe, fields) | {"model": fields["model"] | of_model})

    if pretrained:
        for key in overrides.keys() & {*_FROM_THE_TOKENIZER, "vocab_size", "init_scale"}:
            raise InputError(f"{key} cannot be set, because --from gives the weights and tokenizer")
    else:
        for key in recipe.model.keys() & _FROM_THE_TOKENIZER:
            raise InputError(f"{key} comes from the tokenizer that the run learns: set vocab_size")
    limits = {"max_len": recipe.config().max_len, "batch_tokens": recipe.batch_tokens}
    for key, limit in limits.items():  # a recipe's length gives way to these, but not a chosen one
        if "context_length" in overrides and recipe.context_length > limit:
            raise InputError(f"context_length is {recipe.context_length}, but {key} only {limit}")
    GenerationSettings(num_beams=recipe.num_beams, length_penalty=recipe.length_penalty)
    return recipe


def check_resumable(started_with: Recipe, asked_for: Recipe) -> None:
    """Refuse a recipe under which the run would be another run."""
    before, after = (dict(recipe) | dict(recipe.config()) for recipe in (started_with, asked_for))
    for key, value in before.items():
        if key not in ("model", *_MAY_CHANGE_ON_RESUMING) and after[key] != value:
            raise InputError(
                f"the run was started with {key} = {value!r}, and cannot resume with {after[key]!r}"
            )


def _read(name: str | os.PathLike[str]) -> Recipe:
    path = RECIPES[name] if isinstance(name, str) and name in RECIPES else Path(name).expanduser()
    if not path.suffix and not path.exists():
        raise InputError(f"recipe must be {', '.join(RECIPES)} or a TOML file, not {str(name)!r}")
    return Recipe(**with_nones(Recipe, read_table(path)))
