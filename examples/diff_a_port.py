"""SmolLM2 in transformers against a short JAX port with one slip. Can you see it first?"""

import jax
import jax.numpy as jnp
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import triptych

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
original = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
config = original.config
weights = {name: jnp.asarray(x.detach().numpy()) for name, x in original.model.named_parameters()}


def linear(x, name):
    return jnp.einsum("...i,oi->...o", x, weights[f"{name}.weight"])


def norm(x, name):
    squares = jnp.mean(x * x, axis=-1, keepdims=True)
    return x * jax.lax.rsqrt(squares + config.rms_norm_eps) * weights[f"{name}.weight"]


def rotate(x):
    half = config.head_dim // 2
    rates = config.rope_parameters["rope_theta"] ** (-jnp.arange(half) / half)
    angles = jnp.arange(x.shape[1])[:, None, None] * rates
    a, b, cos, sin = x[..., :half], x[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def attention(x, name):
    heads = (*x.shape[:2], -1, config.head_dim)
    q, k, v = (linear(x, f"{name}.{part}_proj").reshape(heads) for part in "qkv")
    q, k = rotate(q), rotate(k)
    k, v = (jnp.tile(part, (1, 1, q.shape[2] // k.shape[2], 1)) for part in (k, v))
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) / config.head_dim**0.5
    scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -jnp.inf)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v)
    return linear(mixed.reshape(x.shape), f"{name}.o_proj")


def feed_forward(x, name):
    hidden = jax.nn.silu(linear(x, f"{name}.gate_proj")) * linear(x, f"{name}.up_proj")
    return linear(hidden, f"{name}.down_proj")


def port(ids):
    x = weights["embed_tokens.weight"][ids]
    for layer in (f"layers.{n}" for n in range(config.num_hidden_layers)):
        x += attention(norm(x, f"{layer}.input_layernorm"), f"{layer}.self_attn")
        x += feed_forward(norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
    return linear(norm(x, "norm"), "embed_tokens")


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    ids = tokenizer(
        "A port is right when it gives the same numbers.", return_tensors="np"
    ).input_ids
    # The slip is `jnp.tile`. Each key head serves neighbouring query heads, which is `jnp.repeat`.
    print(triptych.diff(original, port, ids))
