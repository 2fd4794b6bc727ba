"""The reference on a probe, with some of its parts replaced by faulty ones.

With no fault, what runs is `impl_numpy.Transformer` as it is, whatever the config.
"""

from collections.abc import Iterator
from functools import cached_property, lru_cache

import numpy as np
from jaxtyping import Float

from impl_numpy import Transformer
from impl_numpy.layers import States
from impl_numpy.params import locate
from impl_numpy.primitives import unchanged
from triptych.models.running.batches import Padding
from triptych.verify.check import sites
from triptych.verify.check.faults import (
    APPLIED_IN_ORDER,
    attention,
    defaults,
    embeddings,
    experts,
    ignored,
    tensors,
    wiring,
)
from triptych.verify.check.faults.fault import Change, Fault, Key, Value, Variant
from triptych.verify.check.faults.place import Copy, Impossible, Place
from triptych.verify.check.probes import (
    Output,
    Probe,
    is_blank,
    per_token,
    shapes_of,
    small_vocabulary,
)
from triptych.verify.check.sites import STACKS, Site
from triptych_specs.config import Stack
from triptych_specs.tracing import replaced
from triptych_specs.weights import Weight


class Altered:
    def __init__(self, variant: Variant, probe: Probe, dtype: type = np.float32) -> None:
        self.probe, self.config, self.dtype = probe, probe.config, dtype
        self.variant, self._defaults = variant, defaults(probe.config)
        switches = frozenset(item for item in variant.items() if item[0][0].is_switch)
        if switches not in probe.idle:
            probe.idle[switches] = frozenset(self._idle_parts())
        self.idle = probe.idle[switches]
        # Only these values can change the output on this probe.
        self.variant = {key: value for key, value in variant.items() if self._is_read(key)}
        # The positions at which rounding could send a token to another expert.
        self.undecided: Padding = np.zeros_like(probe.real)
        self.inputs: dict[Site, States] = {}  # of the sublayers of rewired layers, before any norm

    def get(self, fault: Fault, site: Site) -> Value:
        """The fault's value, or None if it has no such site."""
        key = fault, site
        return self.variant[key] if key in self.variant else self._defaults.get(key)

    @cached_property
    def read(self) -> frozenset[Key]:
        """Where another value could change the output."""
        return frozenset(filter(self._is_read, self._defaults))

    def shows(self, change: Change) -> bool:
        """Whether the change is read somewhere, and each of its faults has a use."""
        return not self.read.isdisjoint(change) and all(x in self._faults for x, _ in change)

    def output(self) -> Output:
        try:
            with np.errstate(all="ignore"):
                return per_token(self.model(**self._arguments(*self.config.stacks)), self.probe)
        except (ValueError, IndexError, AttributeError) as error:
            if self.variant:  # its shapes do not fit, or it is a fault of a part that is not there
                raise Impossible from error
            raise

    @cached_property
    def model(self) -> Transformer:
        copy = Copy(self._without_idle_parts())
        in_order = sorted(self.variant.items(), key=lambda item: APPLIED_IN_ORDER[item[0][0]])
        for (fault, site), value in in_order:
            fault.apply(Place(self, copy, site), value)
        for site in sites.routers(self.config):
            if site.stack == self.config.stacks[-1] and site not in self.idle:
                experts.NotingTies.apply(Place(self, copy, site))
        return copy.model

    def encoded(self, layers: int | None) -> States:
        """The encoder's states after so many of its layers, before any final norm."""
        encoder = replaced(self.model.encoder, layers=self.model.encoder.layers[:layers], norm=None)
        return replaced(self.model, encoder=encoder).encode(**self._arguments("encoder"))

    def added_to_tokens(self, stack: Stack) -> Float[np.ndarray, "len d_model"]:
        """What the embedding adds to the tokens of an unpadded row."""
        copy, ids = Copy(self.model), np.zeros_like(self.probe.ids[stack])
        copy.set(f"{stack}.embedding.tokens.weight", np.zeros((1, self.config.d_model)))
        copy.set(f"{stack}.embedding.norm", None)
        return copy.own(f"{stack}.embedding")(ids, np.arange(ids.shape[1])[None])[0]

    def loadable(self, name: str, weight: Weight) -> Weight:
        """A matrix stays in float32, to spare memory: its products have the dtype of the states."""
        if is_blank(weight):
            return _zeros(weight.shape)
        is_matrix = weight.ndim == 2 and ".embedding." not in name
        return weight if is_matrix else weight.astype(self.dtype, copy=False)

    @cached_property
    def _faults(self) -> set[Fault]:
        return {fault for fault, _ in self.read}

    def _is_read(self, key: Key) -> bool:
        fault, site = key
        parts = (STACKS[site.stack],) if fault.is_read_when_idle(site) else site.lineage
        return self.idle.isdisjoint(parts) and fault.is_read(self, site)

    def _idle_parts(self) -> Iterator[Site]:
        """Those that the probe's weights silence, and those that the variant does not have."""
        config, get = self.config, self.get
        silent = {site for site in sites.all_sublayers(config) if tensors.is_silent(self, site)}
        yield from silent
        heard = (site for site in sites.cross_attentions(config) if site not in silent)
        sources = {get(fault, site) for site in heard for fault in attention.SOURCES}
        if len(config.stacks) == 2 and sources <= {"decoder"}:
            yield STACKS["encoder"]
        for site in sites.all_sublayers(config):
            is_unread = site in silent and get(wiring.NORM_FIRST, site)
            if get(tensors.SKIPPED, site + "_norm") or (
                is_unread and not get(wiring.RESIDUAL, site)
            ):
                yield site + "_norm"
            if get(wiring.OUTPUT_NORM, site) == "none":
                yield site + "_output_norm"
            for part in ("query", "key"):
                if get(attention.QK_NORM, site) not in (None, "plain", "whole", "late", part):
                    yield site + f".{part}_norm"
        for fault in (wiring.EMBEDDING_NORM, wiring.FINAL_NORM):
            yield from (site for site in fault.sites(config) if not get(fault, site))
        for site in sites.embeddings(config):
            if config.positions == "learned" != get(embeddings.POSITIONS, site):
                yield site + ".positions"

    def _without_idle_parts(self) -> Transformer:
        """The loaded reference, which wastes no time on what adds nothing."""
        fields = self.get(ignored.IGNORED, STACKS[self.config.stacks[-1]]) or ()
        if (key := (self.dtype, bool(self.variant), fields)) not in self.probe.models:
            config = small_vocabulary(self.config).replace(**ignored.usual(fields))
            if self.variant:  # naming a newer field builds the parts that have room for every fault
                config = config.replace(attention_output_bias=config.biases_attention_output)
            self.probe.models[key] = model = Transformer(config)
            for name in shapes_of(config):
                setattr(*locate(model, name), self.loadable(name, self.probe.weights[name]))
        if (key, self.idle) not in self.probe.models:
            copy = Copy(self.probe.models[key])
            for site in self.idle:
                if self.idle.isdisjoint(site.lineage[:-1]):
                    copy.set(site, unchanged if site.endswith("norm") else self._silence(site))
            self.probe.models[key, self.idle] = copy.model
        return self.probe.models[key, self.idle]

    def _silence(self, site: Site) -> object:
        shape = *self.probe.ids[site.stack].shape, self.config.d_model
        zeros: States = np.zeros(shape, self.dtype)
        return None if site.endswith("positions") else lambda *_, **__: zeros

    def _arguments(self, *stacks: Stack) -> dict[str, np.ndarray]:
        arguments = {}
        for stack in stacks:
            side, rows = "src" if stack == "encoder" else "tgt", self.model.config.vocab_size(stack)
            arguments[side] = self.probe.ids[stack] % rows
            arguments[f"{side}_padding"] = self.probe.padding(stack)
        return arguments


@lru_cache(maxsize=64)
def _zeros(shape: tuple[int, ...]) -> Weight:
    """Never written to, so they take no memory."""
    return np.zeros(shape, np.float32)
