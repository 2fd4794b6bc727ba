"""How the sublayers, their norms and the residual sums are joined."""

from collections.abc import Iterator
from functools import partial

from jaxtyping import Integer
from numpy import ndarray

from impl_numpy.layers import States
from impl_numpy.masks import Mask
from triptych.verify.check import sites
from triptych.verify.check.faults.fault import COMMON, Change, Fault, always, everywhere
from triptych.verify.check.faults.norms import bare_norm
from triptych.verify.check.faults.place import Override, Place
from triptych_specs.config import TransformerConfig
from triptych_specs.layers import sublayers


class Rewired(Override):
    """A layer that joins its own parts in another way."""

    def __call__(
        self,
        x: States,
        mask: Mask,
        positions: Integer[ndarray, "#batch len"],
        memory: States | None = None,
        src_mask: Mask | None = None,
        *_: object,
    ) -> States:
        layer, config, layer_input = self.place.site, self.place.config, x
        for name in sublayers(config, layer.stack):
            get = partial(self.place.altered.get, site=layer + f".{name}")
            part, norm = getattr(self, name), getattr(self, f"{name}_norm")
            residual, sums_norm = get(RESIDUAL), get(NORM_FIRST) is False
            raw = self.place.altered.inputs[layer + f".{name}"] = (
                layer_input if get(PARALLEL) else x
            )
            h = raw if sums_norm else norm(raw)
            if name == "self_attention":
                y = part(h, raw if get(RAW_KEYS) else h, mask, positions)
            else:
                y = part(h, memory, src_mask) if name == "cross_attention" else part(h)
            if get(OUTPUT_NORM) == "sum":
                x = getattr(self, f"{name}_output_norm")(x + y)
                continue
            y = getattr(self, f"{name}_output_norm")(y) if get(OUTPUT_NORM) else y
            y = y if config.residual_scale == 1 else y * config.residual_scale
            if residual in ("normalised", "after norm"):
                x = norm(x) + y if residual == "normalised" else x + norm(y)
            else:
                y = y + {None: x, "none": 0, "layer input": layer_input, "twice": 2 * x}[residual]
                x = norm(y) if sums_norm else y
        return x


def rewire(place: Place, _: object = None) -> None:
    Rewired.apply(place.at(place.site.lineage[-2]))


def _add_norm(place: Place, has_norm: bool) -> None:
    """To take one away needs nothing: it is then idle."""
    if has_norm:
        place.copy.set(place.site, bare_norm(place.config))


_Switch = partial(Fault, is_switch=True, is_read_when_idle=always)

NORM_FIRST = _Switch(
    sites=lambda config: () if config.norm_after_sublayer else sites.all_sublayers(config),
    default=lambda config, _: config.norm_first,
    apply=rewire,
    cause="norm-order",
    does={
        True: "normalises before the sublayer (pre-norm)",
        False: "normalises after the residual sum (post-norm)",
    },
    fix="post-norm is norm(x + sublayer(x)); pre-norm is x + sublayer(norm(x))",
    cost=COMMON,
    field="norm_first",
)
FINAL_NORM = _Switch(
    sites=sites.final_norms,
    default=lambda config, _: config.final_norm,
    apply=_add_norm,
    cause="final-norm",
    does={True: "has a norm after the last layer", False: "has no norm after the last layer"},
    fix="normalise a stack's output if, and only if, final_norm is set",
    cost=COMMON,
    field="final_norm",
    deliberate=always,
)
EMBEDDING_NORM = _Switch(
    sites=sites.embedding_norms,
    default=lambda config, _: config.embedding_norm,
    apply=_add_norm,
    cause="embedding-norm",
    does={True: "has a norm after the embedding", False: "has no norm after the embedding"},
    fix="normalise the embeddings if, and only if, embedding_norm is set",
    field="embedding_norm",
    deliberate=always,
)
OUTPUT_NORM = _Switch(
    sites=lambda config: [
        s for s in sites.all_sublayers(config) if s + "_output_norm" in sites.norms(config)
    ],
    default="result",
    apply=rewire,
    cause="norm-order",
    does={
        "none": "has no norm on the sublayer's result",
        "sum": "applies the norm of the sublayer's result after the residual sum",
    },
    fix="normalise the sublayer's result before the sum: x + output_norm(sublayer(...))",
    field="sandwich_norm",
)
PARALLEL = Fault(
    sites=lambda config: [s for s in sites.all_sublayers(config) if s.role != "self_attention"],
    default=lambda config, _: config.parallel_sublayers,
    apply=rewire,
    cause="residual",
    does={
        True: "runs a layer's sublayers side by side, each on the layer's input",
        False: "runs a layer's sublayers one after the other",
    },
    fix="give each sublayer the layer's input if, and only if, parallel_sublayers is set",
    field="parallel_sublayers",
)
RESIDUAL = _Switch(
    sites=sites.all_sublayers,
    apply=rewire,
    cause="residual",
    does={
        "none": "has no residual sum",
        "normalised": "takes the residual from after the norm: norm(x) + sublayer(...)",
        "after norm": "adds the residual after the norm: x + norm(sublayer(x))",
        "layer input": "adds the whole layer's input as the residual, not the sublayer's",
        "twice": "adds the residual twice",
    },
    fix="add the sublayer's own input, as it was before any pre-norm, and ahead of any post-norm",
)
RAW_KEYS = Fault(
    sites=sites.self_attentions,
    apply=rewire,
    is_read=lambda altered, site: bool(altered.get(NORM_FIRST, site)),
    cause="norm-order",
    does={True: "makes its queries from after the pre-norm, but its keys and values from before"},
    fix="normalise once, and give the result to queries, keys and values alike",
)


def combinations(config: TransformerConfig) -> Iterator[Change]:
    other_order = {NORM_FIRST: not config.norm_first}
    yield everywhere(config, other_order | {FINAL_NORM: not config.final_norm})
