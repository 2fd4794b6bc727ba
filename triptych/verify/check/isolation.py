"""Probes that isolate one part of the model, or magnify one fault.

A sublayer whose tensors are all zero adds nothing to the residual stream. So the weights alone can
switch off all of a port but one part, and the output then shows that part, whatever is wrong with
the others. The probes start with nothing switched on, and end with everything.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ParamSpec

import numpy as np

from triptych.verify.check import sites
from triptych.verify.check.altered import Altered
from triptych.verify.check.faults import embeddings, norms, rotary, tensors, wiring
from triptych.verify.check.faults.fault import Key, Variant
from triptych.verify.check.probes import (
    Probe,
    Sizes,
    Tokens,
    is_blank,
    make_tokens,
    neutral,
    plain_ids,
    random_weights,
    token_rows,
    with_tokens,
)
from triptych.verify.check.sites import STACKS, Scope, Site
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.weights import Weights

# The size of the activations and the tolerance, which allows for cancelling the positions in
# float32. At the first size epsilon rivals the variance; at the second, the standard deviation.
FAINT = (5e-3, 2e-3)
FAINTEST = (5e-5, 5e-3)
MEDIUM = Sizes(1, 33, 29)
HUGE = 1e7
LOUD = (8, 1e-4)  # the least factor on the hidden layers, and the tolerance
_ENDS = ("output", "head")

Names = tuple[str, ...]


Arguments = ParamSpec("Arguments")


def _once(method: Callable[Arguments, Probe]) -> Callable[Arguments, Probe]:
    """Results are remembered by probe, so an equal probe must be the same object."""

    def remembering(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Probe:
        made = vars(arguments[0]).setdefault("_made", {})
        if (key := (method, arguments[1:], *keywords.items())) not in made:
            made[key] = method(*arguments, **keywords)
        return made[key]

    return remembering


@dataclass(eq=False)
class ProbeSet:
    config: TransformerConfig
    sizes: Sizes
    constrain: Callable[[Weights], Weights]  # to the weights that the port can hold
    layout: str = "mixed"
    seed: int = 0

    def __post_init__(self) -> None:
        self.weights = random_weights(self.config, self.seed)
        weights, ids = self.constrain(self.weights), self.tokens(self.layout)
        self.ordinary = Probe("random weights", self.config, weights, ids)
        self.leading = replace(self.ordinary, label="left-padded rows", ids=self.tokens("leading"))
        self._neutral = {name: neutral(name, weight) for name, weight in self.weights.items()}

    def tokens(self, layout: str, sizes: Sizes | None = None) -> Tokens:
        return make_tokens(self.config, sizes or self.sizes, layout, self.seed)

    def whole(self, variant: Variant, other_pad_ids: bool) -> list[Probe]:
        """The probes of the whole model. A port that matches them all agrees on short rows."""
        probes = [self.ordinary, self._faint(variant, self.ordinary, *FAINT), self._loud]
        if any(self.config.pad_id(stack) is not None for stack in self.config.stacks):
            probes.append(self.leading)
            if other_pad_ids:
                probes.append(self._other_pad_ids)
        # One token, which has no neighbour to attend to, can only take agreement away.
        return [*probes, self.medium, *([] if variant else [self._one_token])]

    def isolating(self, variant: Variant) -> Iterator[Probe]:
        """Each of these needs little more than those before it."""
        config, last = self.config, self.config.stacks[-1]
        # A sublayer with no residual sum cuts the stream. A feed-forward can be made to bridge it.
        cuts = [
            s for s in sites.all_sublayers(config) if variant.get((wiring.RESIDUAL, s)) == "none"
        ]
        is_plain = not (config.gated_feed_forward or config.num_experts)
        has_room = is_plain and config.d_ff >= 2 * config.d_model
        bridges = tuple(site for site in cuts if not site.is_attention and has_room)
        label, focus = "the embedding and the output layer alone", (last, *_ENDS)
        bare = self.only(label, (), focus, bridges)
        normed = self.only(f"the {last}'s norms alone", self._norms(last), focus, bridges)
        # The first has no bridges, and so shows the cuts themselves.
        for probe in dict.fromkeys([self.only(label, (), focus, ()), bare]):
            yield self._scaled_tokens(probe, HUGE, "huge token embeddings, with no sublayer on")
        yield self._scaled_tokens(normed, HUGE, "huge token embeddings, with only the norms on")
        yield self._scaled_tokens(bare, 0, "the positions alone")
        yield from (bare, normed)
        yield self._faint(variant, normed, *FAINT)
        yield self._faint(variant, normed, *FAINTEST)
        yield from self._sublayers(variant, bridges, set(cuts) - set(bridges))
        yield self._faint(variant, self.ordinary, *FAINTEST)

    @cached_property
    def faint_gains(self) -> Probe:
        """For low precision, in which tokens cannot cancel their positions."""
        weights = self.constrain(_faint_vectors({}, self.ordinary.weights, FAINT[0]))
        return replace(self.ordinary, label=f"gains of size {FAINT[0]:g}", weights=weights)

    @cached_property
    def medium(self) -> Probe:
        ids = self.tokens("none", MEDIUM if self.sizes.src_len != self.sizes.tgt_len else None)
        label = f"a row of {max(rows.shape[1] for rows in ids.values())} tokens"
        return replace(self.ordinary, label=label, ids=ids, optional=True)

    @cached_property
    def _one_token(self) -> Probe:
        ids = self.tokens("none", Sizes(1, 1, 1))
        return replace(self.ordinary, label="a single token", ids=ids, optional=True)

    @_once
    def only(
        self, label: str, on: Names, focus: Names, bridges: Scope = (), unpadded: bool = False
    ) -> Probe:
        """The tables, the output layer and the tensors whose names begin with one of `on`."""
        kept = {
            name: weight
            for name, weight in self.weights.items()
            if name.startswith((*on, *_ENDS)) or (".embedding." in name and weight.ndim == 2)
        }
        weights = self.constrain(self._neutral | (self._passing(bridges) if bridges else {}) | kept)
        ids = self.tokens("none") if unpadded and self.layout == "mixed" else self.ordinary.ids
        return Probe(label, self.config, weights, ids, focus, whole=False)

    def _sublayers(self, variant: Variant, bridges: Scope, cuts: set[Site]) -> Iterator[Probe]:
        """From the output backwards: what cuts the stream must stay on to show the rest."""
        config, last = self.config, self.config.stacks[-1]
        support: Names = ()
        crossing = f"decoder.layers.{config.num_decoder_layers - 1}.cross_attention"
        for stack in reversed(config.stacks):
            if stack != last:
                support += (f"{crossing}.",)
                if any(site.stack == stack for site in bridges):  # no bridges, to show the cuts
                    yield self.only("the encoder's embedding alone", support, (stack,))
                # Behind a cut, this is the first probe in which cross-attention has an input.
                on, first = support + self._norms(stack), (stack, *[crossing] * bool(cuts))
                yield self.only("the encoder's norms alone", on, first, bridges)
            own = [site for site in [*sites.all_sublayers(config)][::-1] if site.stack == stack]
            staged = 0  # the one layer that is sure to see the tokens
            if cuts.isdisjoint(own):
                layer = sites.layers_of(config, stack)[-1]
                staged = variant.get((tensors.LAYER, layer), layer).layer  # whose tensors it reads
                own.sort(key=lambda site: site.role == "cross_attention")  # it needs the encoder
            for site in own:
                focus: Names = (site, *_borrowers(variant, site))
                if site == crossing:
                    focus += ("encoder.embedding", "encoder.norm")
                if support and stack == last:
                    focus += (f"{last}.embedding", *(s for s in support if "attention" in s))
                if site.layer == staged and site in sites.attentions(config):
                    yield from self._attention_by_stages(variant, site, support, focus, bridges)
                on = (*support, site, *[sites.relative_table(stack)] * site.is_attention)
                yield self.only(f"{site} alone", on, focus, bridges)
                if site in cuts:
                    support += (site,)

    def _attention_by_stages(
        self, variant: Variant, site: Site, support: Names, focus: Names, bridges: Scope
    ) -> Iterator[Probe]:
        """Constant values, then values that are averaged evenly, then scores. All unpadded."""

        def stage(what: str, *off: str) -> Probe:
            silent = tuple(f"{site}.{name}" for name in off)
            on = [x for x in self.weights if x.startswith(site) and not x.startswith(silent)]
            on += [sites.relative_table(site.stack)] * ("kernel.relative" not in off)
            return self.only(f"the {what} of {site}", (*support, *on), focus, bridges, True)

        yield stage("output layer", "value.weight", "query", "key", "kernel.relative")
        yield stage("values", "query", "key", "kernel.relative")
        if self.config.positions == "relative":
            yield stage("relative bias", "query", "key")
        scores = stage("scores", "kernel.relative")
        unplaced = variant.get((embeddings.POSITIONS, STACKS[site.stack] + ".embedding")) == "none"
        may_rotate = self.config.d_rotary or unplaced or (rotary.ROTATION, site) in variant
        if may_rotate and site.role == "self_attention":
            yield self._first_dimension(scores, site)
        yield scores

    @_once
    def _first_dimension(self, probe: Probe, site: Site) -> Probe:
        """A head's dimension 0 turns alike under any rotary pairing, base, width or direction."""
        weights, d_head = dict(probe.weights), self.config.d_head
        for name, weight in probe.weights.items():
            is_first = np.arange(weight.shape[-1]) % d_head == 0
            if name.startswith((f"{site}.query.", f"{site}.key.")):
                weights[name] = weight * is_first * d_head**0.25
            elif name.startswith((f"{site}.query_norm", f"{site}.key_norm")):
                weights[name] = weight * is_first
        label = f"one dimension of the scores of {site}"
        return replace(probe, label=label, weights=self.constrain(weights))

    def _norms(self, stack: Stack) -> Names:
        return tuple(name for name in self.weights if name.startswith(stack) and "norm." in name)

    def _passing(self, feed_forwards: Scope) -> Weights:
        """Matrices that return the input: f(x) - f(-x) = x for ReLU, GELU and SiLU alike."""
        shape, d_model = (self.config.d_model, self.config.d_ff), self.config.d_model
        both_signs = np.eye(*shape, dtype=np.float32) - np.eye(*shape, d_model, dtype=np.float32)
        matrices = {"hidden": both_signs, "output": both_signs.T.copy()}
        return {f"{s}.{part}.weight": x for s in feed_forwards for part, x in matrices.items()}

    @_once
    def _scaled_tokens(self, probe: Probe, factor: float, label: str) -> Probe:
        stack, weights = self.config.stacks[-1], probe.weights
        # Zeros could fill a small tied table, and then the output would show nothing.
        if factor or not self.config.ties_output or self.config.vocab_size(stack) > 32:
            ids = probe.ids[stack]
            weights = with_tokens(probe, stack, ids, token_rows(probe, stack, ids) * factor)
        return replace(probe, label=label, weights=self.constrain(weights))

    def _faint(self, variant: Variant, probe: Probe, size: float, tolerance: float) -> Probe:
        known = frozenset(
            ((fault, site), value)
            for (fault, site), value in variant.items()
            if site.role == "embedding" or fault is norms.GAIN_OFFSET
        )
        return self._cancelling(known, probe, size, tolerance)

    @_once
    def _cancelling(
        self, known: frozenset[tuple[Key, object]], probe: Probe, size: float, tolerance: float
    ) -> Probe:
        """Every norm gets a faint input: vectors are small, and tokens cancel their positions."""
        # Only the first position's sinusoids are exact enough for the faintest probe.
        sizes = self.sizes._replace(src_len=1, tgt_len=1) if size < FAINT[0] else self.sizes
        ids = self.tokens("none", sizes)
        for stack, rows in ids.items():
            rows[:] = np.resize(plain_ids(self.config, stack), rows.shape[1])
        weights = _faint_vectors(dict(known), probe.weights, size)
        faint = replace(probe, weights=weights, ids=ids, tolerance=tolerance)
        altered = Altered(dict(known), replace(self.ordinary, ids=ids), np.float64)
        for stack, rows in ids.items():
            scale = altered.get(embeddings.TOKEN_SCALE, STACKS[stack] + ".embedding")
            noise = token_rows(probe, stack, rows[0]) * size * self.config.d_model**0.5
            cancelling = (noise - altered.added_to_tokens(stack)) / scale
            faint = replace(faint, weights=with_tokens(faint, stack, rows[0], cancelling))
        label = f"activations of size {size:g}, where an epsilon matters"
        held = self.constrain(faint.weights)  # a gain that the port lacks cannot be made faint
        return replace(faint, label=label, weights=held, optional=sizes != self.sizes)

    @cached_property
    def _loud(self) -> Probe:
        """Ordinary hidden layers never reach a clamp. To spare memory, only two layers change."""
        factor, weights = max(LOUD[0], self.config.gate_limit or 0), dict(self.weights)
        powers = {"gate": 1, "hidden": 1, "output": -1}
        for name in map(Site, self.weights):
            *_, module, end = name.split(".")
            is_outer = name.layer in (0, self.config.num_layers(name.stack) - 1)
            if is_outer and ".feed_forward." in name and module in powers and end == "weight":
                weights[name] = weights[name] * factor ** powers[module]
        label, ids = f"hidden layers {factor:g} times as large", self.tokens("none")
        return Probe(label, self.config, self.constrain(weights), ids, tolerance=LOUD[1])

    @cached_property
    def _other_pad_ids(self) -> Probe:
        """A port that ignores the config's pad ids is right by luck until they change."""
        changes = {}
        for index, stack in enumerate(self.config.stacks):
            if self.config.pad_id(stack) is not None:
                ids, side = plain_ids(self.config, stack), "src" if stack == "encoder" else "tgt"
                changes[f"{side}_pad_id"] = ids[index % len(ids)]
        config = self.config.replace(**changes)
        label = " and ".join(f"{field}={value}" for field, value in changes.items())
        ids_there = make_tokens(config, self.sizes, "mixed", self.seed)
        return replace(self.ordinary, label=label, config=config, ids=ids_there, optional=True)


def _borrowers(variant: Variant, site: Site) -> Iterator[Site]:
    """The sublayers of other layers that read this one's tensors."""
    for (fault, layer), source in variant.items():
        if fault is tensors.LAYER and site.startswith(f"{source}."):
            yield layer + f".{site.role}"


def _faint_vectors(variant: Variant, weights: Weights, size: float) -> Weights:
    """Gains and biases times `size`. The output layer makes up for it."""
    faint = {
        name: weight * size if weight.ndim == 1 and not is_blank(weight) else weight
        for name, weight in weights.items()
    }
    for (fault, site), offset in variant.items():
        if fault is norms.GAIN_OFFSET and f"{site}.weight" in faint:
            faint[f"{site}.weight"] = faint[f"{site}.weight"] - offset
    return faint | {
        name: faint[name] / size for name in {"output.weight", "output.bias"} & {*faint}
    }
