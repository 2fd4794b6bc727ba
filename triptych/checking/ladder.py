"""Probes that isolate one part of the model, or magnify one fault.

A sublayer whose tensors are all zero adds nothing to the residual stream. So the weights alone can
switch off all of a port but one part, and the output then shows that part, whatever is wrong with
the others. The ladder starts with nothing switched on, and ends with everything.
"""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

import numpy as np

from triptych.checking.knobs import Variant, sublayer_sites
from triptych.checking.probes import (
    Probe,
    Sizes,
    Tokens,
    is_blank,
    make_tokens,
    neutral,
    plain_ids,
)
from triptych.checking.variant import Run
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.weights import Weights, init_weights

# The size of the activations and the tolerance, which allows for cancelling the positions in
# float32. At the first size epsilon rivals the variance; at the second, the standard deviation.
FAINT = (5e-3, 2e-3)
FAINTEST = (5e-5, 5e-3)
LONG = Sizes(1, 33, 29)


class Ladder:
    def __init__(
        self,
        config: TransformerConfig,
        sizes: Sizes,
        constrain: Callable[[Weights], Weights],
        layout: str = "mixed",
        seed: int = 0,
    ) -> None:
        self.config, self.sizes, self.constrain, self.seed = config, sizes, constrain, seed
        self.weights = init_weights(config, seed)
        ids = self.tokens(layout)
        self.ordinary = Probe("ordinary weights", config, constrain(self.weights), ids)
        self.leading = replace(self.ordinary, label="leading padding", ids=self.tokens("leading"))
        self._neutral = {name: neutral(name, weight) for name, weight in self.weights.items()}
        self._unpadded = self.tokens("none") if layout == "mixed" else ids
        self._made: dict[Hashable, Probe] = {}

    def tokens(self, layout: str, sizes: Sizes | None = None) -> Tokens:
        return make_tokens(self.config, sizes or self.sizes, layout, self.seed)

    def whole(self, variant: Variant, other_pad_ids: bool) -> list[Probe]:
        """The probes of the whole model. A port that matches them all agrees."""
        probes = [self.ordinary, self._faint(variant, self.ordinary, *FAINT)]
        if any(self.config.pad_id(stack) is not None for stack in self.config.stacks):
            probes.append(self.leading)
            if other_pad_ids:
                probes.append(self._once("pad ids", self._other_pad_ids))
        return [*probes, self._once("long", self._long)]

    def rungs(self, variant: Variant) -> Iterator[Probe]:
        """The isolating probes, each of which needs little more than those before it."""
        config, last = self.config, self.config.stacks[-1]
        # A sublayer with no residual sum cuts the stream. A feed-forward can be made to bridge it.
        cuts = [
            site for site in sublayer_sites(config) if variant.get(("residual", site)) == "none"
        ]
        has_room = config.d_ff >= 2 * config.d_model
        bridges = tuple(site for site in cuts if site.endswith("feed_forward") and has_room)
        label, focus = "the embedding and the output layer alone", (last, "output")
        bare = self._only(bridges, label, (), focus)
        norms = self._only(bridges, f"the {last}'s norms alone", self._norms(last), focus)
        # The first has no bridges, and so shows the cuts themselves.
        for probe in dict.fromkeys([self._only((), label, (), focus), bare]):
            yield self._scaled_tokens(probe, 1e7, "tokens that drown the positions")
        yield self._scaled_tokens(norms, 1e7, "norms, with tokens that drown the positions")
        yield self._scaled_tokens(bare, 0, "the positions alone")
        yield from (bare, norms)
        yield self._faint(variant, norms, *FAINT)
        yield self._faint(variant, norms, *FAINTEST)
        yield from self._sublayers(variant, bridges, set(cuts) - set(bridges))
        yield self._faint(variant, self.ordinary, *FAINTEST)

    def faint_gains(self) -> Probe:
        """For low precision, in which tokens cannot cancel their positions."""

        def make() -> Probe:
            weights = self.constrain(_faint_vectors(self.ordinary.weights, FAINT[0]))
            return replace(self.ordinary, label=f"gains of size {FAINT[0]:g}", weights=weights)

        return self._once("gains", make)

    def _sublayers(
        self, variant: Variant, bridges: tuple[str, ...], cuts: set[str]
    ) -> Iterator[Probe]:
        """From the output backwards: what cuts the stream must stay on to show the rest."""
        config, last = self.config, self.config.stacks[-1]
        support: tuple[str, ...] = ()
        window = f"decoder.layers.{config.num_decoder_layers - 1}.cross_attention"
        for stack in reversed(config.stacks):
            if stack != last:
                support += (f"{window}.",)
                if any(site.startswith(stack) for site in bridges):  # no bridges, to show the cuts
                    yield self._only((), "the encoder's embedding alone", support, (stack,))
                label = "the encoder's norms alone"
                yield self._only(bridges, label, support + self._norms(stack), (stack,))
            sites = [site for site in reversed(sublayer_sites(config)) if site.startswith(stack)]
            staged = f"{stack}.layers.0."  # the one layer that is sure to see the tokens
            if cuts.isdisjoint(sites):
                layer = f"{stack}.layers.{config.num_layers(stack) - 1}"
                staged = f"{variant.get(('layer', layer), layer)}."  # whose tensors it reads
                sites.sort(key=lambda site: "cross" in site)  # it needs the encoder too
            for site in sites:
                focus = (site, *_borrowers(variant, site))
                if site == window:
                    focus += ("encoder.embedding", "encoder.norm")
                if support and stack == last:
                    focus += (f"{last}.embedding", *(s for s in support if "attention" in s))
                if site.endswith("attention") and site.startswith(staged):
                    yield from self._attention_by_stages(bridges, site, support, focus)
                yield self._only(bridges, f"{site} alone", (*support, site), focus)
                if site in cuts:
                    support += (site,)

    def _attention_by_stages(
        self, bridges: tuple[str, ...], site: str, support: tuple[str, ...], focus: tuple[str, ...]
    ) -> Iterator[Probe]:
        """Constant values, then values that are averaged evenly, then scores. All unpadded."""
        end = (*support, f"{site}.output", f"{site}_norm")
        stages = {"end": f"{site}.value.bias", "values": f"{site}.value", "scores": site}
        for stage, on in stages.items():
            yield self._only(bridges, f"the {stage} of {site}", (*end, on), focus, self._unpadded)

    def _once(self, key: Hashable, make: Callable[[], Probe]) -> Probe:
        """Results are remembered by probe, so an equal probe must be the same object."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _norms(self, stack: Stack) -> tuple[str, ...]:
        return tuple(name for name in self.weights if name.startswith(stack) and "norm." in name)

    def _only(
        self,
        bridges: tuple[str, ...],
        label: str,
        on: tuple[str, ...],
        focus: tuple[str, ...],
        ids: Tokens | None = None,
    ) -> Probe:
        """The tables, the output layer and the tensors whose names begin with one of `on`."""

        def make() -> Probe:
            kept = {
                name: weight
                for name, weight in self.weights.items()
                if name.startswith((*on, "output")) or (".embedding." in name and weight.ndim == 2)
            }
            passing = self._passing(bridges) if bridges else {}
            weights = self.constrain(self._neutral | passing | kept)
            return Probe(label, self.config, weights, ids or self.ordinary.ids, focus, whole=False)

        return self._once((bridges, label, on, focus), make)

    def _passing(self, feed_forwards: tuple[str, ...]) -> Weights:
        """Matrices that return the input: f(x) - f(-x) = x for ReLU, GELU and SiLU alike."""
        shape, d_model = (self.config.d_model, self.config.d_ff), self.config.d_model
        both_signs = np.eye(*shape, dtype=np.float32) - np.eye(*shape, d_model, dtype=np.float32)
        matrices = {"hidden": both_signs, "output": both_signs.T.copy()}
        return {f"{s}.{part}.weight": x for s in feed_forwards for part, x in matrices.items()}

    def _table(self, stack: Stack) -> str:
        return f"{'encoder' if self.config.shares_token_table else stack}.embedding.tokens.weight"

    def _scaled_tokens(self, probe: Probe, factor: float, label: str) -> Probe:
        def make() -> Probe:
            stack = self.config.stacks[-1]
            table = probe.weights[self._table(stack)].copy()
            if factor or self.config.tie_embeddings == "none" or len(table) > 32:
                table[probe.ids[stack]] *= factor
            weights = self.constrain(probe.weights | {self._table(stack): table})
            return replace(probe, label=label, weights=weights)

        return self._once((probe, label), make)

    def _faint(self, variant: Variant, probe: Probe, size: float, tolerance: float) -> Probe:
        """Every norm gets a faint input: vectors are small, and tokens cancel their positions."""
        embedding = {key: value for key, value in variant.items() if key[1].endswith("embedding")}

        def make() -> Probe:
            weights = _faint_vectors(probe.weights, size)
            # Only the first position's sinusoids are exact enough for the faintest probe.
            sizes = self.sizes._replace(src_len=1, tgt_len=1) if size < FAINT[0] else self.sizes
            ids = self.tokens("none", sizes)
            for stack, rows in ids.items():
                rows[:] = np.resize(plain_ids(self.config, stack), rows.shape[1])
            faint = replace(probe, weights=weights, ids=ids, tolerance=tolerance)
            run = Run(self.config, embedding, faint, np.float64)
            for stack, rows in ids.items():
                name, scale = self._table(stack), run.knob("token_scale", f"{stack}.embedding")
                table = probe.weights[name].copy() if name not in cancelled else weights[name]
                noise = probe.weights[name][rows[0]] * size * self.config.d_model**0.5
                table[rows[0]] = (noise - run.positions(stack)[0]) / scale
                weights[name] = table
                cancelled.add(name)
            label = f"activations of size {size:g}"
            held = self.constrain(weights)  # a gain that the port lacks cannot be made faint
            return replace(faint, label=label, weights=held, optional=sizes != self.sizes)

        cancelled: set[str] = set()
        return self._once((probe, size, frozenset(embedding.items())), make)

    def _other_pad_ids(self) -> Probe:
        """A port that ignores the config's pad ids is right by luck until they change."""
        changes = {}
        for index, stack in enumerate(self.config.stacks):
            if self.config.pad_id(stack) is not None:
                ids = plain_ids(self.config, stack)
                changes["src_pad_id" if stack == "encoder" else "tgt_pad_id"] = ids[
                    index % len(ids)
                ]
        config = self.config.replace(**changes)
        label = " and ".join(f"{field}={value}" for field, value in changes.items())
        ids_there = make_tokens(config, self.sizes, "mixed", self.seed)
        return replace(self.ordinary, label=label, config=config, ids=ids_there, optional=True)

    def _long(self) -> Probe:
        sizes = LONG if self.sizes.src_len != self.sizes.tgt_len else self.sizes
        ids = self.tokens("none", sizes)
        return replace(self.ordinary, label="one long row", ids=ids, optional=True)


def _borrowers(variant: Variant, site: str) -> Iterator[str]:
    """The sublayers of other layers that read this one's tensors."""
    for (knob, layer), source in variant.items():
        if knob == "layer" and site.startswith(f"{source}."):
            yield layer + site.removeprefix(source)


def _faint_vectors(weights: Weights, size: float) -> Weights:
    """Gains and biases times `size`. The output layer makes up for it."""
    faint = {
        name: weight * size if weight.ndim == 1 and not is_blank(weight) else weight
        for name, weight in weights.items()
    }
    return faint | {
        name: faint[name] / size for name in {"output.weight", "output.bias"} & {*faint}
    }
