"""Models from transformers, Linen, NNX and Equinox, with no `call` to help."""

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
import transformers as T
from flax import linen, nnx

from tests.check.zoo import CONTEXT, HEADS, VOCAB, WIDTH
from tests.support import TINY
from triptych import check_module, load

pytestmark = pytest.mark.slow

SIZES = {
    "vocab_size": 60,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
GROUPED = SIZES | {"num_key_value_heads": 2}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
}
T5 = {"vocab_size": 60, "d_model": 32, "d_kv": 6, "d_ff": 48, "num_layers": 2, "num_heads": 4}


@pytest.mark.parametrize(
    ("kind", "config", "settings"),
    [
        (
            T.LlamaForCausalLM,
            GROUPED,
            {"positions": "rotary_halves", "norm": "rms", "num_kv_heads": 2},
        ),
        (T.Qwen2ForCausalLM, GROUPED | {"rope_parameters": YARN}, {"rotary_scaling": "yarn"}),
        (T.Qwen3ForCausalLM, GROUPED | {"head_dim": 16}, {"qk_norm": True, "head_size": 16}),
        (
            T.Gemma2ForCausalLM,
            GROUPED | {"head_dim": 8, "sliding_window": 40},
            {"sandwich_norm": True, "window": 40, "window_pattern": "wf", "logit_cap": 30.0},
        ),
        (T.Olmo2ForCausalLM, GROUPED, {"norm_after_sublayer": True, "qk_norm_across_heads": True}),
        (T.GPTNeoXForCausalLM, SIZES, {"parallel_sublayers": True, "rotary_fraction": 0.25}),
        (T.MixtralForCausalLM, GROUPED | {"num_local_experts": 4}, {"num_experts": 4}),
        (T.T5ForConditionalGeneration, T5, {"positions": "relative", "attention_scale": 1.0}),
        (T.BertModel, SIZES, {"layer_norm_eps": 1e-12, "activation": "gelu"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_model_of_transformers_is_correct(kind, config, settings):
    result = check_module(kind(kind.config_class(**config)))
    assert result.ok, result
    assert settings.items() <= result.settings.items()


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x, mask):
        x += linen.SelfAttention(HEADS)(linen.LayerNorm()(x), mask=mask)
        return x + linen.Dense(WIDTH)(linen.gelu(linen.Dense(40)(linen.LayerNorm()(x)))), None


class LinenGpt(linen.Module):
    """Its layers' tensors are stacked, for a scan."""

    @linen.compact
    def __call__(self, ids, train=True):
        words = linen.Embed(VOCAB, WIDTH)
        places = self.param("places", linen.initializers.zeros, (1, CONTEXT, WIDTH))
        x = linen.Dropout(0.1)(words(ids) + places[:, : ids.shape[1]], deterministic=not train)
        options = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}
        layers = linen.scan(LinenBlock, in_axes=linen.broadcast, **options)()
        return words.attend(linen.LayerNorm()(layers(x, linen.make_causal_mask(ids))[0]))


def test_a_linen_model_is_correct():
    model = LinenGpt()
    variables = model.init(jax.random.key(0), jnp.ones((1, 3), int), train=False)
    result = check_module(model.bind(variables))
    assert result.ok, result
    assert (result.config.num_decoder_layers, result.settings["activation"]) == (2, "gelu_tanh")
    assert result.parameters.total == sum(leaf.size for leaf in jax.tree.leaves(variables))


class EquinoxLlama(eqx.Module):
    """For one row at a time, as is usual in Equinox."""

    parts: list
    past: jax.Array

    def __init__(self, key):
        self.parts = [
            eqx.nn.Embedding(VOCAB, WIDTH, key=key),
            eqx.nn.MultiheadAttention(HEADS, WIDTH, key=key),
            eqx.nn.MLP(WIDTH, WIDTH, 40, 1, jax.nn.silu, key=key),
            eqx.nn.Linear(WIDTH, VOCAB, key=key),
            *(eqx.nn.RMSNorm(WIDTH, use_bias=False) for _ in range(3)),
        ]
        self.past = jnp.tril(jnp.ones((CONTEXT, CONTEXT)))

    def __call__(self, ids, *, key):
        words, attention, mlp, top, *norms = self.parts
        turn = jax.vmap(eqx.nn.RotaryPositionalEmbedding(WIDTH // HEADS), 1, 1)
        x, mask = jax.vmap(words)(ids), self.past[: len(ids), : len(ids)] > 0
        h = jax.vmap(norms[0])(x)
        x += attention(h, h, h, mask, key=key, process_heads=lambda q, k, v: (turn(q), turn(k), v))
        x += jax.vmap(mlp)(jax.vmap(norms[1])(x))
        return jax.vmap(top)(jax.vmap(norms[2])(x))


def test_an_equinox_model_is_correct():
    result = check_module(EquinoxLlama(jax.random.key(0)))
    assert result.ok, result
    assert (result.config.positions, result.config.norm) == ("rotary_halves", "rms")


def test_our_own_flax_model_is_correct():
    result = check_module(load(TINY, "flax", optimize=False).model)
    assert (result.ok, result.causes) == (True, ())


class NoisyEncoder(nnx.Module):
    def __init__(self, rngs):
        self.words, self.places = (nnx.Embed(n, WIDTH, rngs=rngs) for n in (VOCAB, CONTEXT))
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(WIDTH, 40, rngs=rngs), nnx.Linear(40, WIDTH, rngs=rngs)
        self.first, self.second = (nnx.LayerNorm(WIDTH, rngs=rngs) for _ in range(2))
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, ids):
        x = self.words(ids) + self.places(jnp.arange(ids.shape[1]))
        x = self.first(x + self.dropout(self.attention(x), deterministic=False))
        return self.second(x + self.down(nnx.relu(self.up(x))))


def test_dropout_that_eval_cannot_reach_does_not_hide_a_missing_mask():
    result = check_module(NoisyEncoder(nnx.Rngs(0)))
    mistakes = {cause.id for cause in result.causes if cause.kind == "mistake"}
    assert (mistakes, result.unexplained) == ({"nondeterministic", "padding-mask"}, None)
