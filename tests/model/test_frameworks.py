"""The PyTorch and Flax models are ordinary modules, and PyTorch's own layers agree with ours."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn

import impl_flax
import impl_numpy
import impl_torch
from tests.configs import VARIANTS
from tests.support import TINY
from triptych import InputError, init_weights
from triptych.models.running.batches import random_batch
from triptych.verify.agreement import relative_error

SMALL = TINY.replace(num_encoder_layers=1, num_decoder_layers=1)
SRC, TGT = random_batch(TINY, 3, 7, 5).arguments.values()
BLIND_SRC, LEFT_PADDED_TGT = SRC * [[1], [1], [0]], TGT[:, ::-1].copy()
EXPECTED = impl_numpy.Transformer.from_weights(SMALL, init_weights(SMALL))(SRC, TGT)


def stock_state(weights, config):
    """Our weights under the names of torch.nn.Transformer."""
    state = {}
    for kind in ("weight", "bias"):
        for stack in config.stacks:
            state[f"{stack}.norm.{kind}"] = weights[f"{stack}.norm.{kind}"]
            attentions = {"self_attention": "self_attn"}
            attentions |= {"cross_attention": "multihead_attn"} if stack == "decoder" else {}
            for index in range(config.num_layers(stack)):
                layer = f"{stack}.layers.{index}"
                names = {"feed_forward.hidden": "linear1", "feed_forward.output": "linear2"}
                for number, sublayer in enumerate([*attentions, "feed_forward"], start=1):
                    names[f"{sublayer}_norm"] = f"norm{number}"
                for ours, theirs in attentions.items():
                    names[f"{ours}.output"] = f"{theirs}.out_proj"
                    qkv = [
                        weights[f"{layer}.{ours}.{x}.{kind}"].T for x in ("query", "key", "value")
                    ]
                    state[f"{layer}.{theirs}.in_proj_{kind}"] = np.concatenate(qkv)
                for ours, theirs in names.items():
                    state[f"{layer}.{theirs}.{kind}"] = weights[f"{layer}.{ours}.{kind}"].T
    return {name: torch.tensor(array) for name, array in state.items()}


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
def test_stock_pytorch_layers_with_our_weights_give_our_result(norm_first, activation):
    config = TINY.replace(final_norm=True, norm_first=norm_first, activation=activation)
    weights = init_weights(config, dtype="float64")
    trace = impl_numpy.Transformer.from_weights(config, weights).trace(SRC, TGT)
    stock = nn.Transformer(
        24,
        4,
        2,
        3,
        56,
        0.0,
        activation,
        batch_first=True,
        norm_first=norm_first,
        dtype=torch.double,
    )
    stock.load_state_dict(stock_state(weights, config))
    states = stock(
        torch.tensor(trace["encoder.embedding"]),
        torch.tensor(trace["decoder.embedding"]),
        tgt_mask=torch.ones(5, 5, dtype=torch.bool).triu(1),
        src_key_padding_mask=torch.tensor(SRC == 0),
        memory_key_padding_mask=torch.tensor(SRC == 0),
        tgt_key_padding_mask=torch.tensor(TGT == 0),
    )
    assert relative_error(trace["decoder"][TGT > 0], states.detach().numpy()[TGT > 0]) < 1e-11


def test_a_new_pytorch_model_trains_with_dropout_and_finite_gradients():
    model = impl_torch.Transformer(SMALL)
    src, tgt = torch.tensor(BLIND_SRC), torch.tensor(LEFT_PADDED_TGT)
    assert not torch.equal(model(src, tgt), model(src, tgt))
    model(src, tgt).square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert torch.equal(model.eval()(src, tgt), model(src, tgt))


def test_a_new_flax_model_trains_with_dropout_and_finite_gradients():
    model = impl_flax.Transformer(SMALL, rngs=nnx.Rngs(0))
    step = nnx.jit(nnx.value_and_grad(lambda m: jnp.mean(m(BLIND_SRC, LEFT_PADDED_TGT) ** 2)))
    (first, gradients), (second, _) = step(model), step(model)
    assert first != second
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(gradients))


def test_a_loaded_flax_model_can_turn_dropout_on():
    model = impl_flax.Transformer.from_weights(SMALL, init_weights(SMALL))
    model.train()
    assert relative_error(np.asarray(model(SRC, TGT)), EXPECTED) > 0.01


def test_a_tied_table_is_one_parameter():
    config = VARIANTS["bart-like"]
    weights = init_weights(config)
    assert len([*impl_torch.Transformer.from_weights(config, weights).parameters()]) == len(weights)
    state = nnx.state(impl_flax.Transformer.from_weights(config, weights), nnx.Param)
    assert len(jax.tree.leaves(state)) == len(weights)


def test_everything_is_made_on_the_inputs_device():
    model = impl_torch.Transformer(SMALL).to("meta")
    src, tgt = torch.tensor(SRC).to("meta"), torch.tensor(TGT).to("meta")
    assert all(mask.is_meta for mask in impl_torch.create_masks(src, tgt))
    assert model(src, tgt).is_meta


@pytest.mark.parametrize("impl", ["torch", "flax"])
def test_compiled_code_agrees_and_gives_nan_for_a_bad_id(impl):
    if impl == "torch":
        model = impl_torch.Transformer.from_weights(SMALL, init_weights(SMALL))
        compiled = torch.compile(model, fullgraph=True, backend="eager")

        def run(src):
            return compiled(torch.tensor(src), torch.tensor(TGT)).detach().numpy()
    else:
        model = impl_flax.Transformer.from_weights(SMALL, init_weights(SMALL))
        compiled = nnx.jit(lambda model, src, tgt: model(src, tgt))

        def run(src):
            return np.asarray(compiled(model, src, TGT))

    assert relative_error(run(SRC), EXPECTED) < 1e-5
    bad = SRC.copy()
    bad[0, 0], bad[1, 0] = -1, 37
    output = run(bad)
    assert np.isnan(output[:2]).all()
    assert relative_error(output[2], EXPECTED[2]) < 1e-5


def test_float64_in_flax_without_x64_is_an_error_and_not_float32():
    weights = init_weights(SMALL, dtype="float64")
    with pytest.raises(InputError, match="enable_x64"):
        impl_flax.Transformer.from_weights(SMALL, weights)
    with jax.enable_x64():
        model = impl_flax.Transformer.from_weights(SMALL, weights)
    with pytest.raises(InputError, match="enable_x64"):
        model(SRC, TGT)


@pytest.mark.slow
def test_flax_agrees_under_the_compiler_settings_that_users_get(tmp_path):
    """The other tests turn XLA's optimisations off, to compile sooner."""
    ours = ("XLA_FLAGS", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS")
    env = {name: value for name, value in os.environ.items() if name not in ours}
    command = [sys.executable, "-m", "triptych", "compare", "modern", "--set=num_decoder_layers=1"]
    env |= {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    run = subprocess.run(command, env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "All three agree" in run.stdout
    assert any(tmp_path.iterdir()), "the command keeps what it compiled"
