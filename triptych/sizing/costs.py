"""Arithmetic and memory in closed form.

FLOPs are those of matrix products alone, attention's two included, and a multiply-add is 2.
Hidden scores count, because the model as written computes them before it masks them.
"""

from dataclasses import dataclass

from triptych_specs.config import TransformerConfig
from triptych_specs.counts import count_parameters

BYTES_PER_NUMBER = {"float64": 8, "float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Flops:
    """The FLOPs of one pass through the model, by part."""

    projections: int  # Q, K, V and attention's output map
    attention: int  # Q K^T, and the weights times V
    feed_forward: int
    output: int

    @property
    def total(self) -> int:
        return self.projections + self.attention + self.feed_forward + self.output


def forward_flops(config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int) -> Flops:
    encoders, decoders = config.num_encoder_layers, config.num_decoder_layers
    crosses = decoders if config.has_encoder else 0
    layer_tokens = encoders * src_len + decoders * tgt_len
    return _flops(
        config,
        batch_size,
        projected=4 * layer_tokens + crosses * 2 * (tgt_len + src_len),
        pairs=encoders * src_len**2 + decoders * tgt_len**2 + crosses * tgt_len * src_len,
        fed_forward=layer_tokens,
        predicted=tgt_len if decoders else 0,
    )


def training_flops(config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int) -> int:
    """Going backward, each product costs two more: one for the gradient of each factor."""
    return 3 * forward_flops(config, batch_size, src_len, tgt_len).total


def decoding_flops(config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int) -> int:
    """The cached step that reads target token number `tgt_len`; 0 without a decoder."""
    decoders = config.num_decoder_layers
    crosses = decoders if config.has_encoder else 0
    return _flops(
        config,
        batch_size,
        projected=4 * decoders + 2 * crosses,  # the source's keys and values are in the cache
        pairs=decoders * tgt_len + crosses * src_len,
        fed_forward=decoders,
        predicted=1 if decoders else 0,
    ).total


def _flops(
    config: TransformerConfig,
    batch_size: int,
    *,
    projected: int,
    pairs: int,
    fed_forward: int,
    predicted: int,
) -> Flops:
    """From how many tokens, or pairs of query and key, go through each kind of product."""
    dot = 2 * batch_size * config.d_model  # one dot product of width d_model in every row
    return Flops(
        projections=dot * config.d_model * projected,
        attention=dot * 2 * pairs,
        feed_forward=dot * 2 * config.d_ff * fed_forward,
        output=dot * config.vocab_size("decoder") * predicted,
    )


def memory_bytes(
    config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int, dtype: str
) -> dict[str, int]:
    """Bytes by use, with everything held in one dtype."""
    weights = count_parameters(config).total
    cached_tokens = batch_size * (tgt_len + (src_len if config.has_encoder else 0))
    numbers = {
        "weights": weights,
        "gradients": weights,
        "adam_state": 2 * weights,
        "kv_cache": 2 * config.num_decoder_layers * cached_tokens * config.d_model,
    }
    return {use: count * BYTES_PER_NUMBER[dtype] for use, count in numbers.items()}
