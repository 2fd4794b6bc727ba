"""Arithmetic and memory in closed form, read from the description of each layer.

FLOPs are those of matrix products alone, attention's two included, and a multiply-add is 2.
Hidden scores count, because the model as written computes them before it masks them.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.counts import count_parameters
from triptych_specs.layers import Layer, LinearMap, Sublayer, layer_groups, widths

BYTES_PER_NUMBER = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Flops:
    """The FLOPs of one pass through the model, by part."""

    projections: int = 0  # Q, K, V and attention's output map
    attention: int = 0  # Q K^T, and the weights times V
    feed_forward: int = 0  # with experts: the router, and those that it chooses
    output: int = 0

    @property
    def total(self) -> int:
        return self.projections + self.attention + self.feed_forward + self.output


def each_sublayer(
    config: TransformerConfig, *stacks: Stack
) -> Iterator[tuple[int, Layer, Sublayer]]:
    """Each kind of sublayer in these stacks, after how many there are of it and its layer."""
    for stack in stacks:
        for group in layer_groups(config, stack):
            yield from ((group.count, group.layer, x) for x in group.layer.sublayers)


def forward_flops(config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int) -> Flops:
    flops = Counter(output=_output_products(config) * tgt_len)
    for times, layer, sublayer in each_sublayer(config, *config.stacks):
        length = src_len if layer.stack == "encoder" else tgt_len
        keys = src_len if sublayer.name == "cross_attention" else length
        for part, products in _products(config, sublayer, length, keys, new_keys=keys).items():
            flops[part] += times * products
    return Flops(**{part: 2 * batch_size * products for part, products in flops.items()})


def training_flops(config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int) -> int:
    """Going backward, each product costs two more: one for the gradient of each factor."""
    return 3 * forward_flops(config, batch_size, src_len, tgt_len).total


def decoding_flops(config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int) -> int:
    """The cached step that reads target token number `tgt_len`; 0 without a decoder."""
    products = _output_products(config)
    for times, layer, sublayer in each_sublayer(config, "decoder"):
        keys = _cached_keys(layer, sublayer, src_len, tgt_len)
        new_keys = int(sublayer.name == "self_attention")  # the source's are in the cache
        products += times * sum(_products(config, sublayer, 1, keys, new_keys).values())
    return 2 * batch_size * products


def flops_beyond_windows(
    config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int
) -> int:
    """What a forward pass would save if each query met only as many keys as its window holds."""
    pairs = 0
    for times, layer, sublayer in each_sublayer(config, *config.stacks):
        if layer.window and sublayer.name == "self_attention":
            both_ways = layer.stack == "encoder"
            length, held = (src_len, 2 * layer.window - 1) if both_ways else (tgt_len, layer.window)
            pairs += times * length * max(length - held, 0)
    return 2 * batch_size * pairs * _products_per_pair(config)


def active_parameters(config: TransformerConfig) -> int:
    """All but those of the experts that a token does not go through."""
    width, idle = widths(config), 0
    for times, _, sublayer in each_sublayer(config, *config.stacks):
        expert = sum((width[x.d_in] + x.bias) * width[x.d_out] for x in sublayer.expert_maps)
        idle += times * (config.num_experts - config.experts_per_token) * expert
    return count_parameters(config).total - idle


def memory_bytes(
    config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int, dtype: str
) -> dict[str, int]:
    """Bytes by use, with everything held in one dtype."""
    weights = count_parameters(config).total
    keys = sum(
        times * _cached_keys(layer, sublayer, src_len, tgt_len)
        for times, layer, sublayer in each_sublayer(config, "decoder")
    )
    numbers = {
        "weights": weights,
        "gradients": weights,
        "adam_state": 2 * weights,
        "kv_cache": 2 * batch_size * keys * config.kv_heads * config.d_head,
    }
    return {use: count * BYTES_PER_NUMBER[dtype] for use, count in numbers.items()}


def _cached_keys(layer: Layer, sublayer: Sublayer, src_len: int, tgt_len: int) -> int:
    """How many keys a decoder's sublayer needs at its last step."""
    own = min(tgt_len, layer.window or tgt_len)
    return {"self_attention": own, "cross_attention": src_len}.get(sublayer.name, 0)


def _products(
    config: TransformerConfig, sublayer: Sublayer, queries: int, keys: int, new_keys: int
) -> dict[str, int]:
    """One row's multiply-adds in a sublayer, by part of `Flops`."""
    width = widths(config)

    def through(linear: LinearMap) -> int:
        tokens = new_keys if linear.name in ("key", "value") else queries
        return tokens * width[linear.d_in] * width[linear.d_out]

    maps = sum(map(through, sublayer.maps))
    if sublayer.name == "feed_forward":
        experts = config.experts_per_token * sum(map(through, sublayer.expert_maps))
        return {"feed_forward": maps + experts}
    return {"projections": maps, "attention": queries * keys * _products_per_pair(config)}


def _products_per_pair(config: TransformerConfig) -> int:
    """A score and a share of a value, for every query head: sharing keys saves none of them."""
    return 2 * config.num_heads * config.d_head


def _output_products(config: TransformerConfig) -> int:
    return config.d_model * config.vocab_size("decoder") * config.has_decoder
