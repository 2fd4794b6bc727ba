"""What the check of a model found, in the words that its owner needs."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from triptych.verify.check.diagnosis import Findings
from triptych.verify.check.faults import attention, masks, relative, rotary
from triptych.verify.check.modules.adapter import Adapter
from triptych.verify.check.modules.calling import CALL_ADVICE
from triptych.verify.check.modules.choices import Choices
from triptych.verify.check.modules.discovery import ENCODER_ADVICE, Discovery, Intent
from triptych.verify.check.modules.hints import Hints
from triptych.verify.check.modules.placement import describe
from triptych.verify.check.nans import banned
from triptych.verify.check.result import NO_FIX, Cause, Diagnosis
from triptych_specs.errors import InputError, first_few
from triptych_specs.shapes import weight_shapes

# A number outside its range is a mistake, though a config could express it. Each range is well
# beyond what published models have.
_PLAUSIBLE = {
    "layer_norm_eps": (0, 1e-2),
    "attention_scale": (1e-3, 16),
    "embedding_scale": (1e-2, 1e3),
    "logit_scale": (1e-3, 1e3),
    "residual_scale": (1e-2, 10),
}


def report(found: Discovery, findings: Findings, hints: Hints, intent: Intent) -> Diagnosis:
    adapter, result = found.adapter, findings.result
    comparison, ordinary = findings.comparison, findings.comparison.probes.ordinary
    choices = Choices(adapter, findings, intent.meant_at(adapter.config))
    causes = [_unused_positions(cause, adapter, findings, hints) for cause in choices.causes]
    causes = [_reworded(x, adapter, hints, intent) for x in (*causes, *result.causes)]
    causes += [*_seen_in_calling(found), *_skipped_layers(adapter)]
    ok = not result.unexplained and all(cause.fix == NO_FIX for cause in causes)
    if findings.variant and any(c.id == "softmax-output" and c.fix == NO_FIX for c in causes):
        # Log-probabilities are a choice, and would dwarf the error of the mistakes.
        error = comparison.error({}, ordinary)
        result = replace(result, error=error, divergence_error=error)
    if ok:
        tolerance = comparison.allowance(findings.variant, ordinary)
        result = replace(result, error=findings.left, tolerance=tolerance, divergence_error=None)
    return replace(
        result,
        ok=ok,
        config=choices.config,
        first_divergence=None if ok else "output",
        causes=tuple(causes),
        notes=(*result.notes, *_notes(adapter, findings, causes)),
        pairing={name: describe(place) for name, place in adapter.paired.items()},
        parameters=adapter.count(),
    )


def _unused_positions(choice: Cause, adapter: Adapter, findings: Findings, hints: Hints) -> Cause:
    """A decoder may do without positions, but not build them and get nothing from them."""
    has_others = any(fault in (relative.ALIBI, rotary.ROTATION) for fault, _ in findings.variant)
    is_declared = hints.config is not None and hints.config.positions == "none"
    if choice.settings.get("positions") != "none" or has_others or is_declared:
        return choice
    if findings.result.unexplained:  # which may be positions of another kind
        return choice
    shapes = {path: x.shape for path, x in adapter.caller.model.parameters.items()}
    tables = [x for x in _idle(adapter) if shapes[x][1:][-1:] == (adapter.config.d_model,)]
    if parts := [*hints.position_parts(), *tables]:
        does = f"has {parts[0]}, but neither adds positions nor rotates by them"
    elif adapter.config.has_encoder:
        does = "has no positions, so its encoder cannot tell the order of its tokens"
    else:
        return choice
    fix = (
        "add positions to the embeddings, or rotate along the axis of the tokens; "
        "pass positions='none' if it is meant to have none"
    )
    return replace(choice, summary=does, fix=fix, settings={})


def _idle(adapter: Adapter) -> list[str]:
    paired = {piece.tensor.path for place in adapter.placements.values() for piece in place}
    return [path for path in adapter.caller.model.parameters if path not in paired]


def _skipped_layers(adapter: Adapter) -> Iterator[Cause]:
    """A pooler may be idle, but not a whole item of a list whose other items are its layers."""
    items: dict[tuple[str, str], set[str]] = {}
    for path in adapter.caller.model.parameters:
        if found := re.fullmatch(r"(.*?[._])(\d+)\.(.*\..*)", path):
            items.setdefault((found[1], found[2]), set()).add(found[3])
    idle = set(_idle(adapter))
    places = (place for name, place in adapter.placements.items() if ".layers." in name)
    in_layers = {piece.tensor.path for place in places for piece in place}
    paths = {(stem, n): {f"{stem}{n}.{x}" for x in own} for (stem, n), own in items.items()}
    layers = [(key[0], own) for key, own in items.items() if paths[key] & in_layers]
    alike = (key for key, own in items.items() if (key[0], own) in layers)
    if skipped := ["".join(key) for key in alike if paths[key] <= idle]:
        seen = "none of its tensors reaches the output, while those of the other layers do"
        fix = "run every layer, and pass each one's result on to the next"
        yield Cause("unused-weight", f"makes no use of the layer {first_few(skipped)}", seen, fix)


def _reworded(cause: Cause, adapter: Adapter, hints: Hints, intent: Intent) -> Cause:
    """A correct model can look wrong through the wrong `call`, so that is mentioned first."""
    half = adapter.caller.model.half_precision
    rounds = any(isinstance(x, rotary.Rounding) and x.dtype == half for _, x in cause.faults)
    if half and (cause.id == "low-precision" or rounds):
        cause = replace(cause, deliberate=True)
    for field, (least, most) in _PLAUSIBLE.items():
        if hints.config is None and not least <= (cause.settings.get(field) or most) <= most:
            cause = replace(cause, settings={}, deliberate=False)  # which makes it a mistake
    if cause.kind == "choice" and intent.meant.keys().isdisjoint(cause.settings):
        return replace(cause, fix=NO_FIX)
    if cause.id == "batch-mixing":
        ids = "src.T, tgt.T" if len(adapter.config.stacks) == 2 else "src.T"
        fix = (
            "if it takes (len, batch) ids on purpose, pass call=lambda model, src, tgt: "
            f"model({ids}).swapaxes(0, 1). Otherwise: {cause.fix}"
        )
        return replace(cause, fix=fix)
    if _lacks_future_mask(cause) and (unfilled := adapter.caller.unfilled_masks):
        raise InputError(
            f"your model has no future mask unless it is given {unfilled[0]}: {CALL_ADVICE}"
        )
    if _may_be_masked_model(cause, adapter):
        return replace(
            cause,
            fix=f"none if it is meant to read both ways (see the note). Otherwise: {cause.fix}",
        )
    return cause


def _lacks_future_mask(cause: Cause) -> bool:
    return (masks.FUTURE, "none") in cause.faults


def _may_be_masked_model(cause: Cause, adapter: Adapter) -> bool:
    """An encoder under a vocabulary head is the same code as a decoder that forgot its mask."""
    alone = adapter.config.stacks == ("decoder",) and not adapter.headless
    return alone and _lacks_future_mask(cause)


def _seen_in_calling(found: Discovery) -> Iterator[Cause]:
    adapter, config = found.adapter, found.adapter.config
    if found.needs_training_mode:
        does = "applies its future mask only while self.training is set, and was checked so"
        seen = "a later token moves earlier positions in evaluation mode, and not in training mode"
        yield Cause("future-mask", does, seen, NO_FIX, deliberate=True)
    if failure := adapter.caller.fixed_length:
        length = adapter.caller.sizes.tgt_len
        does = f"runs only at length {length}, and was checked so: {failure}"
        is_whole_table = config.positions != "learned" or config.max_len == length
        fix = NO_FIX if is_whole_table else "take the length from the input's shape"
        seen = f"it has positions for {config.max_len} tokens, but takes no other length"
        yield Cause("fixed-length", does, seen, fix, deliberate=is_whole_table)
    if shared := adapter.shared_by_heads:
        piece = adapter.placements[f"{shared[0]}.query.weight"][0]
        yield Cause(
            attention.SPLIT.cause,
            "splits into heads before it projects, and all heads share one projection",
            f"{piece.tensor} has shape {piece.tensor.shape}, so a head sees only its own "
            f"{config.d_head} of the {config.d_model} features",
            "project all of d_model to d_model for queries, keys and values, and then split",
            where=tuple(map(str, shared)),
        )


def _notes(adapter: Adapter, findings: Findings, causes: list[Cause]) -> Iterator[str]:
    model, config = adapter.caller.model, adapter.config
    if numbers := [path for path in _idle(adapter) if math.prod(model.parameters[path].shape) == 1]:
        yield f"Taken for constants, and left as they are: {first_few(numbers)}."
    if idle := [path for path in _idle(adapter) if path not in numbers]:
        yield f"Not counted, because they do not reach the output: {first_few(idle)}."
    lacking = [name for name in weight_shapes(config) if name not in adapter.placements]
    if adapter.headless:
        lacking.remove("output.weight")
        yield "It returns a decoder's states, so it was compared up to the output layer."
    if lacking:
        yield f"It has no {first_few(lacking)}, so ours were held at 0, or at 1 for a norm's gain."
    output = findings.comparison.output(findings.comparison.probes.ordinary)
    if output is not None and (tokens := np.flatnonzero(banned(adapter.port, output))).size:
        yield f"Logits that are always -inf were not compared: {first_few(map(str, tokens))}."
    if adapter.scalars:
        yield (
            "Its norms have one gain and one bias for all features, so ours were held uniform. "
            "The paper's LayerNorm learns one of each for every feature."
        )
    if any(_may_be_masked_model(cause, adapter) for cause in causes):
        yield f"Its layer over the vocabulary made us take it for a decoder. {ENCODER_ADVICE}."
    if unfilled := adapter.caller.unfilled_masks:
        yield f"It was given no {first_few(unfilled)}. To check those too, {CALL_ADVICE}"
    if any(cause.id == "padding-mask" and cause.kind == "mistake" for cause in causes):
        yield (
            "If it pads with an id that was not found, pass src_pad_id= and tgt_pad_id=. "
            "If its source is never padded, pass src_pad_id=None."
        )
    if model.half_precision and not findings.comparison.noise:
        yield f"Its weights are {model.half_precision}. The check ran a copy in float32."
    if all(cause.kind == "choice" for cause in causes) and _is_nan_when_fused(adapter, findings):
        yield (
            "Under torch.no_grad(), PyTorch's fused attention turns a left-padded target into "
            "NaN. torch.backends.mha.set_fastpath_enabled(False) avoids that."
        )


def _is_nan_when_fused(adapter: Adapter, findings: Findings) -> bool:
    if adapter.caller.model.kind != "torch" or not adapter.config.has_decoder:
        return False
    probe = findings.comparison.probes.leading
    fused = replace(adapter, caller=replace(adapter.caller, fused=True))
    try:
        before, after = (np.isnan(x.port.output(probe)[probe.real]).any() for x in (adapter, fused))
    except InputError:
        return False
    return bool(after and not before)
