"""The memory that grows with the batch, in closed form, for the PyTorch model as it is written."""

from collections import Counter
from dataclasses import dataclass

from triptych.models.costs.formulas import BYTES_PER_NUMBER
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.layers import Layer, Sublayer, layer_groups, widths

_INT64 = 8
_BYTES_PER_ID = _INT64 + 1  # and the flag that says whether it is in range

Bytes = Counter[str]  # by part of `Activations`


@dataclass(frozen=True)
class Activations:
    """The bytes that a forward pass in training mode keeps for the backward pass, by part."""

    ids_and_masks: int = 0  # and all else that says where a token is, or which expert it has
    attention: int = 0  # each one's input, Q, K, V and heads, and the encoder's output
    attention_weights: int = 0  # the softmax, before and after the hidden keys are zeroed
    feed_forward: int = 0
    layer_norm: int = 0
    dropout: int = 0
    output: int = 0  # the output layer's input, and the log-probabilities that the loss keeps
    layer_inputs: int = 0  # if layers are recomputed

    @property
    def total(self) -> int:
        return sum(vars(self).values())


def saved_activations(
    config: TransformerConfig,
    batch_size: int,
    src_len: int,
    tgt_len: int,
    dtype: str,
    fused: bool = False,
    recompute: bool = False,
) -> Activations:
    """What autograd saves on the CPU, weights aside, up to and with a cross-entropy loss.

    A `fused` attention keeps no matrix. With `recompute` every layer keeps its input, and only the
    one that is being run again keeps more.
    """
    one_pass = _Pass(config, batch_size, src_len, tgt_len, BYTES_PER_NUMBER[dtype], fused)
    saved: Bytes = Counter()
    largest: Bytes = Counter()
    for stack in config.stacks:
        saved += one_pass.outside_layers(stack)
        for group in layer_groups(config, stack):
            kept = one_pass.layer(group.layer)
            if recompute:
                kept, largest = one_pass.layer_input(stack), max(largest, kept, key=Counter.total)
            saved.update({part: group.count * size for part, size in kept.items()})
    return Activations(**(saved + largest))


def working_bytes(
    config: TransformerConfig,
    batch_size: int,
    src_len: int,
    tgt_len: int,
    dtype: str,
    fused: bool = False,
) -> int:
    """The most that is alive at once in a pass that keeps nothing: that of its widest step."""
    longest = max(src_len * config.has_encoder, tgt_len * config.has_decoder)
    width = widths(config)
    # The scores, masked, their softmax, and that zeroed.
    attention = 0 if fused else 4 * config.num_heads * longest**2
    hidden = max(width.get("d_ff", 0), width.get("d_expert", 0))  # one expert may get every token
    feed_forward = (3 if config.gated_feed_forward else 2) * longest * hidden
    logits = tgt_len * config.vocab_size("decoder") * config.has_decoder
    output = (3 if config.logit_cap else 2) * logits
    # Beside those: the encoder's output, a layer's input, the residual stream and its norm, Q, K,
    # V, and the heads on their way out.
    states = longest * (4 * config.d_model + 6 * config.num_heads * config.d_head)
    return batch_size * BYTES_PER_NUMBER[dtype] * (states + max(attention, feed_forward, output))


@dataclass(frozen=True)
class _Pass:
    config: TransformerConfig
    rows: int
    src_len: int
    tgt_len: int
    number: int  # its bytes
    fused: bool

    def outside_layers(self, stack: Stack) -> Bytes:
        config, length, d = self.config, self._length(stack), self.config.d_model
        has_types = stack == "encoder" and config.type_vocab_size > 0
        ids = self.rows + self._rows_of_positions * ((config.positions == "learned") + has_types)
        small = _BYTES_PER_ID * ids * length
        if not self.fused and any(x.layer.window is None for x in layer_groups(config, stack)):
            small += self.rows * length * (length if stack == "decoder" else 1)  # their one mask
        saved = self._numbers(
            length,
            layer_norm=(config.embedding_norm + config.final_norm) * self._norm(d),
            dropout=d if config.dropout else 0,
        )
        if stack == "decoder":
            copies = 2 if config.logit_cap else 1
            saved += self._numbers(length, output=d + copies * config.vocab_size(stack))
        elif config.has_decoder:
            saved += self._numbers(length, attention=d)
            small += 0 if self.fused else self.rows * length
        return saved + Counter(ids_and_masks=small)

    def layer(self, layer: Layer) -> Bytes:
        config, length, d = self.config, self._length(layer.stack), self.config.d_model
        count = len(layer.sublayers)
        norms = count * (1 + config.sandwich_norm) * self._norm(d)
        norms -= (count - 1) * d * config.parallel_sublayers  # which have one input
        saved = self._numbers(length, layer_norm=norms, dropout=count * d if config.dropout else 0)
        *attentions, feed_forward = layer.sublayers
        for sublayer in attentions:
            saved += self._attention(layer, sublayer)
        return saved + self._feed_forward(length, feed_forward)

    def layer_input(self, stack: Stack) -> Bytes:
        return self._numbers(self._length(stack), layer_inputs=self.config.d_model)

    def _attention(self, layer: Layer, sublayer: Sublayer) -> Bytes:
        config, is_own = self.config, sublayer.name == "self_attention"
        queries = self._length(layer.stack)
        keys = queries if is_own else self.src_len
        heads, d_head, norm = config.num_heads, config.d_head, self._norm(config.d_head)
        kv_heads = config.kv_heads if self.fused else heads  # else they are repeated
        saved = self._numbers(queries, attention=config.d_model + 2 * heads * d_head)
        saved += self._numbers(keys, attention=2 * kv_heads * d_head)
        if config.qk_norm:
            saved += self._numbers(queries * heads + keys * config.kv_heads, layer_norm=norm)
        if is_own:  # a cosine and a sine for each dimension that is turned
            waves = 2 * self._rows_of_positions * queries * config.d_rotary
            saved["ids_and_masks"] += waves * self.number
        if self.fused:  # the logarithm of each softmax's sum, in float32 at least
            saved["attention_weights"] = self.rows * queries * heads * max(self.number, 4)
            return saved
        copies = 3 if config.attention_cap else 2
        saved += self._numbers(queries, attention_weights=copies * heads * keys)
        if is_own and layer.window:
            saved["ids_and_masks"] += self.rows * queries * keys
        if is_own and config.positions == "relative":
            saved["ids_and_masks"] += self._rows_of_positions * queries * keys * _INT64
        return saved

    def _feed_forward(self, length: int, sublayer: Sublayer) -> Bytes:
        config, d = self.config, self.config.d_model
        # ReLU's gradient needs only its result, which is kept anyway. A gate adds both factors.
        copies = 1 + (config.activation != "relu") + 2 * config.gated_feed_forward
        network = d + copies * widths(config)[(sublayer.expert_maps or sublayer.maps)[0].d_out]
        if not sublayer.expert_maps:
            return self._numbers(length, feed_forward=network)
        experts = config.num_experts
        router = d + experts + (experts + 1) * config.renormalize_experts
        chosen = config.experts_per_token * (network + d + 1)  # with its result, and its share
        flags = Counter(ids_and_masks=self.rows * length * 2 * experts)
        return self._numbers(length, feed_forward=router + chosen) + flags

    def _norm(self, width: int) -> int:
        """Its input and a deviation; then LayerNorm keeps a mean, and RMSNorm the scaled input."""
        return 2 * width + 1 if self.config.norm == "rms" else width + 2

    def _numbers(self, length: int, **per_token: int) -> Bytes:
        return Counter({k: n * self.rows * length * self.number for k, n in per_token.items()})

    def _length(self, stack: Stack) -> int:
        return self.src_len if stack == "encoder" else self.tgt_len

    @property
    def _rows_of_positions(self) -> int:
        return self.rows if self.config.positions_skip_padding else 1
