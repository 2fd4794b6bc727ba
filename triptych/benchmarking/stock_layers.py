"""Our weights in PyTorch's TransformerEncoder and TransformerDecoder, the halves of nn.Transformer.

They are built apart because `nn.Transformer` always adds final norms, and always has both.
"""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import nn

from impl_torch.layers import ACTIVATIONS
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.layers import sublayers
from triptych_specs.weights import Weight

_ATTENTIONS = {"self_attention": "self_attn", "cross_attention": "multihead_attn"}


def stock_stack(
    config: TransformerConfig, stack: Stack, weights: Mapping[str, Weight]
) -> nn.Module:
    """One stack without its embedding, with dropout only where the paper has it.

    A decoder with no encoder to attend to is, in PyTorch's terms, an encoder under a causal mask.
    """
    has_cross = "cross_attention" in sublayers(config, stack)
    layer = (nn.TransformerDecoderLayer if has_cross else nn.TransformerEncoderLayer)(
        config.d_model,
        config.num_heads,
        config.d_ff,
        config.dropout,
        ACTIVATIONS[config.activation],
        config.layer_norm_eps,
        batch_first=True,
        norm_first=config.norm_first,
    )
    layer.dropout.p = 0.0  # inside the feed-forward
    for module in layer.modules():
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0
    norm = nn.LayerNorm(config.d_model, config.layer_norm_eps) if config.final_norm else None
    kind: Callable[..., nn.Module] = nn.TransformerDecoder if has_cross else nn.TransformerEncoder
    result = kind(layer, config.num_layers(stack), norm)

    for theirs, ours in _names(config, stack).items():
        path, _, attribute = theirs.rpartition(".")
        parameter = None  # a bias that this model does without
        if ours[0] in weights:
            parameter = nn.Parameter(torch.tensor(np.concatenate([weights[x].T for x in ours])))
            parameter.data = parameter.data.contiguous()
        setattr(result.get_submodule(path), attribute, parameter)
    return result


def _names(config: TransformerConfig, stack: Stack) -> dict[str, list[str]]:
    """Each of PyTorch's parameters, and the weights of ours that it is stacked from."""
    layer = {"linear1.": ["feed_forward.hidden"], "linear2.": ["feed_forward.output"]}
    for number, sublayer in enumerate(sublayers(config, stack), start=1):
        layer[f"norm{number}."] = [f"{sublayer}_norm"]
        if attention := _ATTENTIONS.get(sublayer):
            layer[f"{attention}.in_proj_"] = [f"{sublayer}.{x}" for x in ("query", "key", "value")]
            layer[f"{attention}.out_proj."] = [f"{sublayer}.output"]
    modules = {
        f"layers.{index}.{theirs}": [f"layers.{index}.{name}" for name in ours]
        for index in range(config.num_layers(stack))
        for theirs, ours in layer.items()
    }
    modules |= {"norm.": ["norm"]} if config.final_norm else {}
    return {
        theirs + part: [f"{stack}.{name}.{part}" for name in ours]
        for theirs, ours in modules.items()
        for part in ("weight", "bias")
    }
