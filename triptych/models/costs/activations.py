"""The memory that grows with the batch, in closed form, for the PyTorch model as it is written."""

from collections import Counter
from dataclasses import dataclass, replace

from triptych.models.costs.formulas import BYTES_PER_NUMBER
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.layers import Layer, each_part, layer_groups
from triptych_specs.parts.description import INT64, Bytes, Call, Part, describe_norm

_BYTES_PER_ID = INT64 + 1  # and the flag that says whether it is in range


@dataclass(frozen=True)
class Activations:
    """The bytes that a forward pass in training mode keeps for the backward pass, by part."""

    ids_and_masks: int = 0  # and all else that says where a token is, or which expert it has
    attention: int = 0  # each mixer's input, Q, K, V and heads, and the encoder's output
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
    one_pass = _Pass(config, batch_size, src_len, tgt_len, BYTES_PER_NUMBER[dtype], fused)
    parts = each_part(config, *config.stacks)
    widest = max(part.widest(one_pass.call(layer, part)) for _, layer, part in parts)
    logits = tgt_len * config.vocab_size("decoder") * config.predicts_tokens
    output = (3 if config.logit_cap else 2) * logits
    # Beside those: the encoder's output, a layer's input, the residual stream and its norm, Q, K,
    # V, and the heads on their way out.
    states = longest * (4 * config.d_model + 6 * config.num_heads * config.d_head)
    return batch_size * BYTES_PER_NUMBER[dtype] * (states + max(widest, output))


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
        if not self.fused and any(
            x.layer.sublayers[0].keeps_mask for x in layer_groups(config, stack)
        ):
            small += self.rows * length * (length if stack == "decoder" else 1)  # their one mask
        saved = self._numbers(
            length,
            layer_norm=(config.embedding_norm + config.final_norm)
            * describe_norm(config, "norm").saved(),
            dropout=d if config.dropout else 0,
        )
        if stack == config.stacks[-1] and config.num_labels:
            saved += self._head(length)
        elif stack == "decoder" and config.predicts_tokens:
            copies = 2 if config.logit_cap else 1
            saved += self._numbers(length, output=d + copies * config.vocab_size(stack))
        elif stack != config.stacks[-1]:
            saved += self._numbers(length, attention=d)
            crosses = (x.layer.sublayers[1] for x in layer_groups(config, "decoder"))
            small += self.rows * length * (not self.fused and any(x.keeps_mask for x in crosses))
        return saved + Counter(ids_and_masks=small)

    def layer(self, layer: Layer) -> Bytes:
        config, length, d = self.config, self._length(layer.stack), self.config.d_model
        count = len(layer.sublayers)
        around = (norm for part in layer.sublayers for x in layer.norms_around(part) for norm in x)
        norms = sum(norm.saved() for norm in around)
        norms -= (count - 1) * d * config.parallel_sublayers  # which have one input
        saved = self._numbers(length, layer_norm=norms, dropout=count * d if config.dropout else 0)
        return sum((part.saved(self.call(layer, part)) for part in layer.sublayers), saved)

    def call(self, layer: Layer, part: Part) -> Call:
        sizes = layer.call(part, self.rows, self.src_len, self.tgt_len)
        return replace(
            sizes, fused=self.fused, number=self.number, position_rows=self._rows_of_positions
        )

    def layer_input(self, stack: Stack) -> Bytes:
        return self._numbers(self._length(stack), layer_inputs=self.config.d_model)

    def _head(self, length: int) -> Bytes:
        config, d = self.config, self.config.d_model
        if config.task_head != "sequence":
            return self._numbers(length, output=d + config.num_labels)
        saved = self._numbers(1, output=d + d * (config.pooler != "none") + config.num_labels)
        return saved + Counter(ids_and_masks=2 * self.rows * INT64)  # which token of each row

    def _numbers(self, length: int, **per_token: int) -> Bytes:
        return Counter({k: n * self.rows * length * self.number for k, n in per_token.items()})

    def _length(self, stack: Stack) -> int:
        return self.src_len if stack == "encoder" else self.tgt_len

    @property
    def _rows_of_positions(self) -> int:
        return self.rows if self.config.positions_skip_padding else 1
