"""How the sublayers, their norms and the residual sums are joined."""

from collections.abc import Iterator

from triptych.verify.check import sites
from triptych.verify.check.faults.fault import COMMON, Change, Fault, always, everywhere
from triptych_specs.config import TransformerConfig

NORM_FIRST = Fault(
    sites=sites.all_sublayers,
    default=lambda config, _: config.norm_first,
    cause="norm-order",
    does={
        True: "normalises before the sublayer (pre-norm)",
        False: "normalises after the residual sum (post-norm)",
    },
    fix="post-norm is norm(x + sublayer(x)); pre-norm is x + sublayer(norm(x))",
    cost=COMMON,
    field="norm_first",
)
FINAL_NORM = Fault(
    sites=sites.final_norms,
    default=lambda config, _: config.final_norm,
    cause="final-norm",
    does={True: "has a norm after the last layer", False: "has no norm after the last layer"},
    fix="normalise a stack's output if, and only if, final_norm is set",
    cost=COMMON,
    field="final_norm",
    deliberate=always,
)
EMBEDDING_NORM = Fault(
    sites=sites.embedding_norms,
    default=lambda config, _: config.embedding_norm,
    cause="embedding-norm",
    does={True: "has a norm after the embedding", False: "has no norm after the embedding"},
    fix="normalise the embeddings if, and only if, embedding_norm is set",
    field="embedding_norm",
    deliberate=always,
)
SANDWICH = Fault(
    sites=lambda config: sites.all_sublayers(config) if config.sandwich_norm else [],
    default="result",
    cause="norm-order",
    does={
        "none": "has no norm on the sublayer's result",
        "sum": "applies the sublayer's second norm after the residual sum",
    },
    fix="with sandwich_norm, a sublayer is x + output_norm(sublayer(norm(x)))",
    field="sandwich_norm",
)
PARALLEL = Fault(
    sites=lambda config: [s for s in sites.all_sublayers(config) if s.role != "self_attention"],
    default=lambda config, _: config.parallel_sublayers,
    cause="residual",
    does={
        True: "runs a layer's sublayers side by side, each on the layer's input",
        False: "runs a layer's sublayers one after the other",
    },
    fix="give each sublayer the layer's input if, and only if, parallel_sublayers is set",
    field="parallel_sublayers",
)
RESIDUAL = Fault(
    sites=sites.all_sublayers,
    default="plain",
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
    default=False,
    cause="norm-order",
    does={True: "makes its queries from after the pre-norm, but its keys and values from before"},
    fix="normalise once, and give the result to queries, keys and values alike",
)


def combinations(config: TransformerConfig) -> Iterator[Change]:
    other_order = {NORM_FIRST: not config.norm_first}
    yield everywhere(config, other_order | {FINAL_NORM: not config.final_norm})
