"""Running a model to learn its config and the place of each weight."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from triptych.models.costs.needs import bytes_to_hold
from triptych.system.config_files import make_config
from triptych.system.memory import require_memory
from triptych.verify.check.faults.fault import Settings
from triptych.verify.check.modules.adapter import Adapter
from triptych.verify.check.modules.calling import Caller
from triptych.verify.check.modules.choices import SHAPED, SIZES
from triptych.verify.check.modules.experiments import Experiments
from triptych.verify.check.modules.flow import Tensor
from triptych.verify.check.modules.hints import Hints
from triptych.verify.check.modules.pairing import Pairing, gainless_norms
from triptych.verify.check.modules.placement import Piece, Placement, matrix, size
from triptych.verify.check.modules.structure import Structure
from triptych_specs.config import FAST_TURNS, Stack, TransformerConfig
from triptych_specs.errors import InputError, did_you_mean
from triptych_specs.shapes import weight_shapes

ENCODER_ADVICE = (
    "To check an encoder, such as a masked language model, have `call` return the states "
    "before that layer"
)


@dataclass(frozen=True)
class Intent:
    """What the caller said that the model is meant to be."""

    like: TransformerConfig | None
    given: Settings
    pairing: Mapping[str, str]

    @property
    def meant(self) -> Settings:
        like = {k: v for k, v in self.like or () if k not in SIZES}
        if self.like and self.like.rotary_scaling in FAST_TURNS:  # its default is a size
            like["rotary_original_len"] = self.like.rotary_original_len or self.like.max_len
        return like | self.given

    def meant_at(self, config: TransformerConfig) -> Settings:
        """A scale that follows from a size in `like` may follow from that size in `config`."""
        meant = self.meant
        for field, length in (("logit_scale", "d_model"), ("attention_scale", "d_head")):
            if self.like and field not in self.given:
                pairs = (
                    (getattr(x, field), getattr(x, length) ** -0.5) for x in (self.like, config)
                )
                if all(math.isclose(scale or root, root) for scale, root in pairs):
                    meant[field] = getattr(config, field)
        return meant

    @property
    def single_stack(self) -> Stack | None:
        layers = dict(self.like or ()) | self.given
        if layers.get("num_decoder_layers") == 0:
            return "encoder"
        return "decoder" if layers.get("num_encoder_layers") == 0 else None


@dataclass(frozen=True)
class Discovery:
    adapter: Adapter
    pairing: Pairing
    needs_training_mode: bool


def discover(caller: Caller, hints: Hints, intent: Intent) -> Discovery:
    model = caller.model
    declared = dict(hints.config or ()) | intent.meant
    structure = Structure(caller.flow(), declared.get("norm_after_sublayer", False))
    is_encoder = intent.single_stack == "encoder" or "types" in structure.stacks["encoder"].tables
    if len(structure.stacks) == 1 and structure.head and is_encoder:
        raise InputError(f"it ends in a layer over the vocabulary. {ENCODER_ADVICE}")
    only_tgt = structure.uses[0].operand.sides == {"decoder"}
    single = intent.single_stack or ("decoder" if structure.head or only_tgt else "encoder")
    pairing, adapter = _paired(
        caller, structure, "decoder" if structure.head else single, hints, intent
    )
    require_memory(bytes_to_hold(adapter.config, "float32", copies=2))
    experiments = Experiments(adapter)
    is_causal, needs_training_mode = experiments.is_causal(adapter), False
    if is_causal and not adapter.config.has_decoder and not is_encoder:
        pairing, adapter = _paired(caller, structure, "decoder", hints, intent)
        experiments = Experiments(adapter)
    elif not is_causal and adapter.config.has_decoder and model.set_training(True):
        with contextlib.suppress(InputError):
            needs_training_mode = experiments.is_causal(adapter)
        model.set_training(needs_training_mode)

    fixed = set(intent.pairing)
    if intent.like:  # a checkpoint would be loaded by name
        fixed |= {f"{site}.gate.weight" for site in pairing.named_gates}
    adapter = experiments.laid_out(adapter, pairing, fixed)
    pad_ids = experiments.pad_ids(adapter, hints.pad_ids)
    if caller.unfilled_masks:
        pad_ids = {"src_pad_id": None} | pad_ids
    pad_ids = {"tgt_pad_id": None} | pad_ids
    sides = ["src_pad_id" if x == "encoder" else "tgt_pad_id" for x in adapter.config.stacks]
    settings = {k: v for k, v in pad_ids.items() if k in sides and k not in intent.given}
    return Discovery(adapter.with_settings(**settings), pairing, needs_training_mode)


def _paired(
    caller: Caller, structure: Structure, single: Stack, hints: Hints, intent: Intent
) -> tuple[Pairing, Adapter]:
    pairing = Pairing(structure, single, intent.given.get("num_heads"))
    config = _config(pairing, hints, intent)
    if caller.max_len and not caller.fixed_length:
        config = config.replace(max_len=min(config.max_len, caller.max_len))
    elif caller.max_len and config.positions != "learned":
        config = config.replace(max_len=caller.max_len)
    meant, shared = frozenset(intent.meant), tuple(pairing.shared_by_heads)
    adapter = Adapter(caller, config, pairing.placements, meant, shared)
    overrides = {name: _placement(adapter, name, theirs) for name, theirs in intent.pairing.items()}
    return pairing, adapter.with_placements(overrides)


def _config(pairing: Pairing, hints: Hints, intent: Intent) -> TransformerConfig:
    """What the tensors show, and for the rest the likeliest values."""
    shown, given, structure = pairing.fields, intent.given, pairing.structure
    guesses: Settings = {"positions": "none"} if shown["d_model"] % 2 else {}
    guesses |= dict.fromkeys(gainless_norms(structure), True)
    if hints.max_len and "max_len" not in shown:
        guesses["max_len"] = hints.max_len
    if any(parts.norm_first or parts.is_parallel for parts in structure.stacks.values()):
        guesses["norm_first"] = True
    if not shown["norm_bias"] and "LayerNorm" not in hints.classes:
        guesses["norm"] = "rms"
    if shown.get("positions") == "relative":
        guesses["attention_scale"] = 1.0
    guesses["experts_per_token"] = min(2, shown.get("num_experts") or 2)
    config = bare = make_config(guesses | shown)
    if intent.like is None:
        config = hints.applied_to(config)
    # What it is meant to be comes first, unless its tensors contradict that.
    declared = {k: v for k, v in hints.config or () if k not in SIZES} | intent.meant
    for _ in range(2):  # some fields are valid only beside others
        for field, value in declared.items():
            with contextlib.suppress(InputError):
                other = config.replace(**{field: value})
                is_shown = field in (*SHAPED, *shown, "norm_first")
                if not is_shown and _holds_the_same(other, config, pairing):
                    config = other
    if offset := declared.get("position_offset") if config.positions == "learned" else 0:
        config = config.replace(position_offset=offset, max_len=max(bare.max_len - offset, 1))
    for field, value in given.items():
        if field not in ("position_offset", "max_len"):
            other = make_config(dict(config) | {field: value})
            if not _holds_the_same(other, config, pairing):
                raise InputError(
                    f"{field}={value!r} was given, but its tensors show {getattr(config, field)!r}"
                )
            config = other if field != "norm_first" else config
    if "max_len" in given:
        longest = config.max_len if "max_len" in shown else math.inf
        config = config.replace(max_len=min(given["max_len"], longest))
    return config


def _holds_the_same(one: TransformerConfig, other: TransformerConfig, pairing: Pairing) -> bool:
    """Whether two configs have the same weights, but for norms' that the model lacks."""
    differing = weight_shapes(one).items() ^ weight_shapes(other).items()
    return all("norm." in name and name not in pairing.placements for name, _ in differing)


def _placement(adapter: Adapter, name: str, theirs: str) -> Placement:
    """For an override, which names a tensor or a part of one as the pairing shows it."""
    shapes, tensors = weight_shapes(adapter.config), adapter.caller.model.parameters
    if name not in shapes:
        raise InputError(f"pairing: we have no weight {name!r}{did_you_mean(name, shapes)}")
    known: dict[str, Placement] = {str(place[0]): place for place in adapter.placements.values()}
    if theirs not in known and theirs not in tensors:
        hint = did_you_mean(theirs, [*known, *tensors])
        raise InputError(f"pairing: your model has no tensor {theirs!r}{hint}")
    shape, width = shapes[name], adapter.config.d_model
    is_output = len(shape) == 2 and (shape[0] != width or name.endswith(".output.weight"))
    if theirs in known:
        place = tuple(replace(piece, is_transposed=is_output) for piece in known[theirs])
    else:
        tensor = Tensor(theirs, tuple(tensors[theirs].shape))
        piece = Piece(tensor) if len(shape) == 1 else matrix(tensor, width, False, is_output)
        place = (piece,) if piece else ()
    if size(place) != math.prod(shape):
        raise InputError(f"pairing: {theirs} does not have the shape of {name}, {shape}")
    return place
