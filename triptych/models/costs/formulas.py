"""Arithmetic and parameters in closed form, read from the description of each part.

FLOPs are those of matrix products alone, attention's two included, and a multiply-add is 2.
Hidden scores count, because the model as written computes them before it masks them.
"""

import math
from collections import Counter
from dataclasses import dataclass

from triptych_specs.config import TransformerConfig
from triptych_specs.counts import count_parameters
from triptych_specs.layers import each_part
from triptych_specs.parts.description import Call
from triptych_specs.parts.ends import output_maps

BYTES_PER_NUMBER = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Flops:
    """The FLOPs of one pass through the model, by part."""

    projections: int = 0  # the mixers' linear maps
    attention: int = 0  # Q K^T and the weights times V, or a recurrence
    feed_forward: int = 0  # with experts: the router, and those that it chooses
    output: int = 0

    @property
    def total(self) -> int:
        return self.projections + self.attention + self.feed_forward + self.output


def forward_flops(config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int) -> Flops:
    outputs = 1 if config.task_head == "sequence" else tgt_len if config.has_decoder else src_len
    work = Counter(output=outputs * _output_work(config))
    for times, layer, part in each_part(config, *config.stacks):
        call = layer.call(part, 1, src_len, tgt_len)
        work.update({kind: times * amount for kind, amount in part.multiply_adds(call).items()})
    return Flops(**{kind: 2 * batch_size * amount for kind, amount in work.items()})


def training_flops(config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int) -> int:
    """Going backward, each product costs two more: one for the gradient of each factor."""
    return 3 * forward_flops(config, batch_size, src_len, tgt_len).total


def decoding_flops(config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int) -> int:
    """The cached step that reads target token number `tgt_len`; 0 without a decoder."""
    work = _output_work(config) * config.predicts_tokens
    for times, _, part in each_part(config, "decoder"):
        keys = state.tokens(src_len, tgt_len) if (state := part.state()) else 0
        work += times * sum(part.multiply_adds(Call(1, 1, keys, cached=True)).values())
    return 2 * batch_size * work


def flops_beyond_windows(
    config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int
) -> int:
    """What a forward pass would save if each query met only as many keys as its window holds."""
    work = 0
    for times, layer, part in each_part(config, *config.stacks):
        if (state := part.state()) and state.window:
            call = layer.call(part, 1, src_len, tgt_len)
            held = 2 * state.window - 1 if layer.stack == "encoder" else state.window
            beyond = Call(1, call.queries, max(call.keys - held, 0))
            work += times * part.multiply_adds(beyond)["attention"]
    return 2 * batch_size * work


def parameters_by_part(config: TransformerConfig) -> Counter[str]:
    """As `count_parameters`, with the routed experts apart from the rest of the feed-forward."""
    count, parts = count_parameters(config), each_part(config, *config.stacks)
    copied = ((times, x) for times, _, part in parts for x in part.stored() if x.copies)
    experts = sum(times * x.copies.size * math.prod(x.shape) for times, x in copied if x.copies)
    return Counter(
        embeddings=count.embedding,
        mixers=count.attention,
        feed_forward=count.feed_forward - experts,
        experts=experts,
        norms=count.layer_norm,
        output=count.output,
    )


def idle_parameters(config: TransformerConfig) -> int:
    """Those that any one token does not go through."""
    return sum(n * part.idle_parameters() for n, _, part in each_part(config, *config.stacks))


def _output_work(config: TransformerConfig) -> int:
    return sum(linear.d_in.size * linear.d_out.size for linear in output_maps(config))
