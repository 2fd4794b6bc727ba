"""The memory that grows with the batch, in closed form, for the PyTorch model as it is written."""

from dataclasses import dataclass

from triptych.sizing.costs import BYTES_PER_NUMBER
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.layers import sublayers

_BYTES_PER_ID = 9  # an int64, and the flag that says whether it is in range


@dataclass(frozen=True)
class Activations:
    """The bytes that a forward pass in training mode keeps for the backward pass, by part."""

    ids_and_masks: int
    attention: int  # each one's input, Q, K, V and heads, and the encoder's output
    attention_weights: int  # the softmax, before and after the hidden keys are zeroed
    feed_forward: int
    layer_norm: int
    dropout: int
    output: int  # the output layer's input, and the log-probabilities that the loss keeps

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def saved_activations(
    config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int, dtype: str
) -> Activations:
    """What autograd saves on the CPU, weights aside, up to and with a cross-entropy loss."""
    d, size = config.d_model, batch_size * BYTES_PER_NUMBER[dtype]
    # ReLU's gradient needs only its result, which the next map keeps anyway.
    hidden = config.d_ff * (1 if config.activation == "relu" else 2)
    small = attention = scores = feed_forward = norms = dropout = 0
    for stack in config.stacks:
        length, layers = src_len if stack == "encoder" else tgt_len, config.num_layers(stack)
        sums = layers * len(sublayers(config, stack))
        small += _ids_and_mask(config, stack, batch_size, length)
        attention += layers * 5 * length * d
        scores += layers * length * length
        feed_forward += layers * length * (d + hidden)
        # A norm keeps its input, and a mean and a deviation for each position.
        norms += (sums + config.embedding_norm + config.final_norm) * length * (d + 2)
        dropout += (sums + 1) * length * d if config.dropout else 0
    if config.has_encoder and config.has_decoder:
        small += batch_size * src_len
        attention += (config.num_decoder_layers * (3 * tgt_len + 2 * src_len) + src_len) * d
        scores += config.num_decoder_layers * tgt_len * src_len
    output = tgt_len * (d + config.vocab_size("decoder")) if config.has_decoder else 0
    return Activations(
        ids_and_masks=small,
        attention=size * attention,
        attention_weights=size * 2 * config.num_heads * scores,
        feed_forward=size * feed_forward,
        layer_norm=size * norms,
        dropout=size * dropout,
        output=size * output,
    )


def working_bytes(
    config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int, dtype: str
) -> int:
    """The most that is alive at once in a pass that keeps nothing: that of its widest step."""
    longest = max(src_len * config.has_encoder, tgt_len * config.has_decoder)
    attention = 4 * config.num_heads * longest**2  # the scores, masked, their softmax, and zeroed
    feed_forward = 2 * longest * config.d_ff
    output = 2 * tgt_len * config.vocab_size("decoder") * config.has_decoder
    # Beside those: the encoder's output, a layer's input, the residual stream and its norm, Q, K,
    # V, and the heads on their way out.
    states = 10 * longest * config.d_model
    return batch_size * BYTES_PER_NUMBER[dtype] * (states + max(attention, feed_forward, output))


def _ids_and_mask(config: TransformerConfig, stack: Stack, batch_size: int, length: int) -> int:
    has_types = stack == "encoder" and config.type_vocab_size > 0
    rows_of_ids = batch_size + (config.positions == "learned") + has_types
    mask = batch_size * length * (length if stack == "decoder" else 1)
    return _BYTES_PER_ID * rows_of_ids * length + mask
