"""Checking a model as it is, under its own names."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from triptych.checking.diagnosis import diagnose
from triptych.checking.knobs import key_stack, sublayer_sites
from triptych.checking.modules.adapter import Adapter
from triptych.checking.modules.discovery import ENCODER_ADVICE, default_call, discover
from triptych.checking.modules.inventory import Call, Subject
from triptych.checking.modules.refinement import pad_ids, repaired, with_values_found
from triptych.checking.modules.slots import describe
from triptych.checking.moves import sites_of
from triptych.checking.port import same_randomness
from triptych.checking.preparation import first_call
from triptych.checking.result import Cause, Diagnosis
from triptych.checking.sizes import size_of
from triptych.checking.wording import words
from triptych.output.terminal import Progress, quiet
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError, first_few, require_at_least
from triptych_specs.scalars import with_python_numbers
from triptych_specs.shapes import weight_shapes
from triptych_specs.weights import init_weights


@with_python_numbers
def check_module(
    model: Any,
    call: Call | None = None,
    num_heads: int | None = None,
    *,
    pairing: Mapping[str, str] | None = None,
    seed: int = 0,
    progress: Progress = quiet,
    **fields: Any,
) -> Diagnosis:
    """Check a PyTorch or NNX model. It is left as it was: a copy runs, on weights of our choosing.

    `call(model, src, tgt)` runs it on (batch, len) ids, and returns logits or states. `pairing`
    maps our weight names to its tensors where the inferred pairing is wrong. `fields` are config
    fields that it is meant to have. Any other choice that it makes is reported, and is no failure.
    """
    require_at_least(0, seed=seed)
    if call is not None and not callable(call):
        raise InputError(f"call must be a function of (model, src, tgt), not {call!r}")
    if not isinstance(pairing, Mapping | None) or not all(
        isinstance(name, str) for pair in (pairing or {}).items() for name in pair
    ):
        raise InputError("pairing must be a dict from our weight names to the model's tensor names")
    given = fields | ({} if num_heads is None else {"num_heads": num_heads})
    with same_randomness():
        progress("Pairing the model's tensors with ours")
        adapter, norm_first = discover(_subject(model), call or default_call, given, pairing or {})
        adapter = with_values_found(adapter, set(pairing or ()))
        adapter, result = _diagnose(adapter, norm_first, given, set(pairing or ()), seed, progress)
        notes = (*result.notes, *_notes(adapter, result))
    return replace(
        result,
        ok=not result.unexplained and all(_is_free(cause, given) for cause in result.causes),
        notes=notes,
        causes=tuple(replace(c, fix=_fix(c, adapter, given)) for c in result.causes),
        pairing={name: describe(slot) for name, slot in adapter.slots.items()},
        parameters=adapter.count(),
    )


def _subject(model: Any) -> Subject:
    subject: Subject
    if "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module):
        from triptych.checking.modules.torch_subject import TorchSubject

        subject = TorchSubject(model)
    elif "flax.nnx" in sys.modules and isinstance(model, sys.modules["flax.nnx"].Module):
        from triptych.checking.modules.nnx_subject import NnxSubject

        subject = NnxSubject(model)
    else:
        kind = type(model).__name__
        raise InputError(f"model must be a torch.nn.Module or a flax.nnx.Module, not {kind}")
    if not subject.tensors:
        raise InputError("the model has no parameters")
    return subject


def _is_free(cause: Cause, given: Mapping[str, Any]) -> bool:
    """Whether a cause is a choice that contradicts nothing the caller said."""
    return bool(cause.settings) and not set(cause.settings) & set(given)


def _fix(cause: Cause, adapter: Adapter, given: Mapping[str, Any]) -> str:
    """A correct model can look wrong through the wrong `call`, so that is mentioned first."""
    config = adapter.config
    if _is_free(cause, given):
        return "none needed"
    if cause.id == "batch-mixing":
        ids = "src.T, tgt.T" if len(config.stacks) == 2 else "src.T"
        return (
            "if it takes (len, batch) ids on purpose, pass call=lambda model, src, tgt: "
            f"model({ids}).swapaxes(0, 1). Otherwise: {cause.fix}"
        )
    if _may_be_masked_model(cause, adapter):
        return f"none if it is meant to read both ways (see the note). Otherwise: {cause.fix}"
    return cause.fix


def _may_be_masked_model(cause: Cause, adapter: Adapter) -> bool:
    """An encoder under a vocabulary head is the same code as a decoder that forgot its mask."""
    alone = adapter.config.stacks == ("decoder",) and not adapter.headless
    return alone and cause.summary.startswith(words(adapter.config, "future", "none").does)


def _diagnose(
    adapter: Adapter,
    norm_first: bool,
    given: Mapping[str, Any],
    fixed: set[str],
    seed: int,
    progress: Progress,
) -> tuple[Adapter, Diagnosis]:
    """Diagnose, take what was learnt into the config and the pairing, and do it again."""
    choices = [] if "final_norm" in given else list(_visible_choices(adapter, seed))
    for field, pad_id in pad_ids(adapter).items():
        if field not in given and pad_id != getattr(adapter.config, field):
            size = _size_of_pad_id(adapter.config, field, pad_id, seed)
            adapter = replace(adapter, config=adapter.config.replace(**{field: pad_id}))
            does = f"takes id {pad_id} for padding in {field.partition('_')[0]}"
            evidence = "that token's embedding makes no difference at other positions"
            choices.append(
                Cause("padding-mask", does, evidence, "", size, settings={field: pad_id})
            )
    for turns_left in (2, 1, 0):
        known = dict(adapter.visible_differences())
        if norm_first and not adapter.config.norm_first:
            known |= {("norm_first", site): True for site in sublayer_sites(adapter.config)}
        result, variant = diagnose(adapter.port, adapter.config, seed, progress, known)
        better = repaired(adapter, variant, fixed)
        if better == adapter:
            free = [cause for cause in result.causes if _is_free(cause, given)]
            settings = {key: value for cause in free for key, value in cause.settings.items()}
            # A choice that would change which tensors exist is not the model's to make.
            config = adapter.config.replace(**settings)
            if set(weight_shapes(config)) >= set(weight_shapes(adapter.config)) and turns_left:
                better, choices = replace(adapter, config=config), choices + free
        if better == adapter or not turns_left:
            break
        adapter, norm_first = better, norm_first and not better.config.norm_first
    return adapter, replace(result, causes=(*choices, *result.causes))


def _size_of_pad_id(config: TransformerConfig, field: str, pad_id: int, seed: int) -> float | None:
    """On rows padded with the model's id, the error of masking the config's instead."""
    stack = "encoder" if field == "src_pad_id" else "decoder"
    sites = [site for site in sites_of(config, "pad_id") if key_stack(site) == stack]
    masking = {("pad_id", site): getattr(config, field) for site in sites}
    return size_of(config.replace(**{field: pad_id}), init_weights(config, seed), masking)


def _visible_choices(adapter: Adapter, seed: int) -> Iterator[Cause]:
    """A final norm is as easy to overlook as any choice that leaves no tensor behind."""
    names = [f"{stack}.norm.weight" for stack in adapter.config.stacks]
    if all(name in adapter.slots for name in names):
        tensors = " and ".join(describe(adapter.slots[name]) for name in names)
        config, sites = adapter.config, tuple(name.removesuffix(".weight") for name in names)
        size = size_of(
            config, init_weights(config, seed), {("final_norm", s): False for s in sites}
        )
        does, evidence = words(config, "final_norm", True).does, f"it uses {tensors} there"
        yield Cause("final-norm", does, evidence, "", size, sites, {"final_norm": True})


def _notes(adapter: Adapter, result: Diagnosis) -> Iterator[str]:
    subject = adapter.subject
    paired = {piece.tensor.name for slot in adapter.slots.values() for piece in slot}
    idle = [name for name, t in subject.tensors.items() if name not in paired and not t.fixed]
    if idle:
        yield f"Not counted, because they do not reach the output: {first_few(idle)}."
    lacking = [name for name in weight_shapes(adapter.config) if name not in adapter.slots]
    if adapter.headless:
        lacking.remove("output.weight")
        yield "It returns the decoder's states, so it was compared up to the output layer."
    if lacking:
        yield f"It has no {first_few(lacking)}, so ours were held at 0, or at 1 for a norm's gain."
    if adapter.scalars:
        yield (
            "Its norms have one gain and one bias for all features, so ours were held uniform. "
            "The paper's LayerNorm learns one of each for every feature."
        )
    if any(_may_be_masked_model(cause, adapter) for cause in result.causes):
        yield f"Its layer over the vocabulary made us take it for a decoder. {ENCODER_ADVICE}."
    if any(cause.id == "padding-mask" and not cause.settings for cause in result.causes):
        yield "If it pads with an id that was not found, pass src_pad_id= and tgt_pad_id=."
    if subject.was_training:
        yield "It is in training mode. The check ran a copy in evaluation mode."
    if not any(cause.kind == "mistake" for cause in result.causes) and adapter.config.has_decoder:
        port = replace(adapter, for_inference=True).port
        try:
            probe = first_call(port, adapter.config, 0, echo=False)[0].leading
            nan = np.isnan(port(probe)["output"][probe.real]).any()
        except InputError:
            return
        if nan:
            yield (
                "Under torch.no_grad(), PyTorch's fused attention turns a left-padded target into "
                "NaN. torch.backends.mha.set_fastpath_enabled(False) avoids that."
            )
