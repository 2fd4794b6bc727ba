"""Today's layer, and which parts go into it.

A norm before each sublayer: Xiong et al. (2020), "On Layer Normalization in the Transformer
Architecture". One after it too: Ding et al. (2021), "CogView". One after it alone: Team OLMo
(2024), "2 OLMo 2 Furious". Sublayers that all read the layer's input: Wang and Komatsuzaki (2021),
"GPT-J-6B".
"""

from collections.abc import Callable

from jaxtyping import Bool, Float, Integer
from numpy import ndarray

from impl_numpy.cache import NO_CACHE, LayerCache
from impl_numpy.layers import DecoderLayer, EncoderLayer, States
from impl_numpy.masks import Mask
from impl_numpy.modern.delta import GatedDeltaRule
from impl_numpy.modern.experts import MixtureOfExperts
from impl_numpy.modern.gated import make_network
from impl_numpy.modern.grouped import GroupedAttention
from impl_numpy.modern.latent import LatentAttention
from impl_numpy.modern.norms import make_norm
from impl_numpy.modern.relative import RelativeBias
from impl_numpy.primitives import Module, unchanged
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.tracing import module_at

Norm = Callable[[States], States]


class ModernLayer(Module):
    """A mixer, then a feed-forward, each as x + Sublayer(Norm(x)). Llama has no output norms."""

    def __init__(self, config: TransformerConfig, stack: Stack) -> None:
        self.parallel, self.scale = config.parallel_sublayers, config.residual_scale
        self.self_attention = make_mixer(config)
        self.self_attention_norm, self.self_attention_output_norm = make_norms(config)
        if stack == "decoder" and config.has_encoder:
            self.cross_attention = make_mixer(config)
            self.cross_attention_norm, self.cross_attention_output_norm = make_norms(config)
        self.feed_forward = make_feed_forward(config)
        self.feed_forward_norm, self.feed_forward_output_norm = make_norms(config)

    def __call__(
        self,
        x: States,
        mask: Mask,
        positions: Integer[ndarray, "#batch len"],
        memory: Float[ndarray, "batch src_len d_model"] | None = None,
        src_mask: Bool[ndarray, "batch 1 #len src_len"] | None = None,
        cache: LayerCache = NO_CACHE,
    ) -> States:
        h = self.self_attention_norm(x)
        h = self.self_attention(h, h, mask, positions, cache.own)
        y = x + self.scaled(self.self_attention_output_norm(h))

        if src_mask is not None:
            h = self.cross_attention_norm(x if self.parallel else y)
            h = self.cross_attention(h, memory, src_mask, None, cache.cross)
            y = y + self.scaled(self.cross_attention_output_norm(h))

        h = self.feed_forward_norm(x if self.parallel else y)
        h = self.feed_forward(h)
        return y + self.scaled(self.feed_forward_output_norm(h))

    def scaled(self, h: States) -> States:
        return h if self.scale == 1 else self.scale * h


def make_mixer(config: TransformerConfig) -> Module:
    if config.mixer_pattern == "d":
        return GatedDeltaRule(config)
    return (LatentAttention if config.d_latent else GroupedAttention)(config)


def make_feed_forward(config: TransformerConfig) -> Module:
    return MixtureOfExperts(config) if config.num_experts else make_network(config)


def make_norms(config: TransformerConfig) -> tuple[Norm, Norm]:
    """The one before a sublayer and the one after it."""
    has_second = config.sandwich_norm or config.norm_after_sublayer
    before = make_norm(config) if config.norm_first else unchanged
    return before, make_norm(config) if has_second else unchanged


def make_layer(config: TransformerConfig, stack: Stack) -> Module:
    papers_layer = EncoderLayer if stack == "encoder" else DecoderLayer
    if not config.is_modern:
        return papers_layer(config)
    if config.normalizes_sums:
        return papers_layer(config, make_mixer, make_feed_forward, make_norm)
    return ModernLayer(config, stack)


def make_layers(config: TransformerConfig, stack: Stack) -> list[Module]:
    layers = [make_layer(config.of_layer(n), stack) for n in range(config.num_layers(stack))]
    if config.positions == "relative":
        shared = RelativeBias(config, stack)
        for layer in layers:
            module_at(layer, "self_attention.kernel").relative_bias = shared
    return layers
