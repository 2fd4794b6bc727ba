"""MLX as a side of `diff` and of `check_cache`."""

import numpy as np
import pytest
import torch

from triptych import InputError, capture, check_cache, check_module, diff

mx = pytest.importorskip("mlx.core")
nn = pytest.importorskip("mlx.nn")
sigmoid = mx.sigmoid

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 6, 16), np.float32)
W = RANDOM.standard_normal((16, 16), np.float32) / 4
IDS = RANDOM.integers(50, size=(2, 12))
LLAMA = {
    "model_type": "llama",
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
}


@pytest.fixture
def uncompiled():
    """On a CPU, MLX compiles with g++, which is slow and may be absent."""
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture
def llamas(uncompiled):
    """The same weights in transformers and in mlx-lm."""
    import transformers
    from mlx_lm.models import llama

    torch.manual_seed(0)
    original = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).eval()
    for weight in original.parameters():
        torch.nn.init.normal_(weight, float(weight.ndim == 1), 0.2)
    port = llama.Model(llama.ModelArgs(**LLAMA))
    port.load_weights([(name, mx.array(x.numpy())) for name, x in original.state_dict().items()])
    return original, port


def test_mlx_lm_agrees_with_transformers(llamas):
    result = diff(*llamas, IDS)
    assert result.ok and not any("alone" in note for note in result.notes)
    assert "never used" not in [note.kind for note in result.weights]


@pytest.mark.parametrize(
    ("module", "name", "value", "ours", "theirs"),
    [
        ("self_attn.rope", "base", 500.0, "self.rope(queries)", "cos"),
        ("self_attn", "scale", 0.5, "scaled_dot_product_attention", "scaled_dot_product_attention"),
        ("post_attention_layernorm", "eps", 0.01, "post_attention_layernorm", "variance_epsilon"),
    ],
)
def test_a_slip_in_mlx_is_found_to_the_line(llamas, module, name, value, ours, theirs):
    original, port = llamas
    setattr(dict(port.layers[1].named_modules())[module], name, value)
    first = diff(original, port, IDS).first
    assert first.port.module == f"model.layers.1.{module}"
    assert ours in first.port.source and theirs in first.original.source


def test_writes_loops_and_imported_or_compiled_functions_are_followed(uncompiled):
    def original(x):
        total = np.stack([row @ W for row in x]) + 1
        total[:, 0] = 1 / (1 + np.exp(-total[:, 0]))
        total[1] += total[0]
        return 2 * np.tanh(total * 3)

    def port(x, factor):
        total = mx.stack([row @ mx.array(W) for row in x])
        total += 1
        total[:, 0] = sigmoid(total[:, 0])
        total = total.at[1].add(total[0])
        scaled = total * factor
        return mx.vmap(lambda row: row + row)(mx.tanh(scaled))

    assert diff(original, lambda x: port(x, 3), X).ok
    for wrong in (lambda x: port(x, 2), mx.compile(lambda x: port(x, 2))):
        assert diff(original, wrong, X).first.port.source == "scaled = total * factor"


def test_the_wrappers_come_off_even_after_a_crash():
    def state():
        calls = []
        compiled = mx.compile(lambda x: calls.append(x) or x)
        compiled(mx.ones(1)), compiled(mx.ones(1))
        return len(calls), dict(vars(mx)), dict(vars(mx.fast)), dict(vars(mx.array)), sigmoid

    def crashes_when_recorded(x):
        return sigmoid(x) / (1 // (mx.add is add))

    before, add = state(), mx.add
    assert "ZeroDivisionError" in capture(crashes_when_recorded, X).unrecorded
    assert state() == before


def test_a_module_in_training_is_left_as_it_was():
    model = nn.Sequential(nn.BatchNorm(16), nn.Dropout(0.5))
    mx.random.seed(0)
    assert "random" in [pattern.kind for pattern in diff(np.tanh, model, X).patterns]
    drawn = mx.random.uniform().item()
    mx.random.seed(0)
    assert drawn == mx.random.uniform().item()
    assert not model.layers[0].running_mean.any()


def test_bfloat16_is_rounding():
    half = mx.array(W).astype(mx.bfloat16)
    result = diff(lambda x: np.tanh(x @ W), lambda x: mx.tanh(x.astype(half.dtype) @ half), X)
    assert (result.ok, result.precision) == (True, "bfloat16")


def test_what_mlx_cannot_do_here_is_refused():
    with pytest.raises(InputError, match="MLX"):
        check_module(nn.Linear(2, 2))
    with pytest.raises(InputError, match="PyTorch and JAX"):
        diff(torch.tanh, nn.Tanh(), X, frameworks=("torch", "mlx"), gradients=True)


def test_the_usual_steps_of_transformers_and_of_mlx_lm_pass(llamas):
    from mlx_lm.models.cache import make_prompt_cache

    original, port = llamas

    def step(ids, cache):
        cache = cache or make_prompt_cache(port)
        return port(ids, cache=cache), cache

    assert check_cache(port, step, IDS).ok
    assert check_cache(original, lambda ids, cache: original(ids, cache=cache), IDS).ok
    rope = port.layers[0].self_attn.rope
    port.layers[0].self_attn.rope = lambda x, offset=0: rope(x)
    result = check_cache(port, step, IDS)
    assert (result.first_position, result.cause) == (1, "positions")
    assert "rope" in result.first.port.source


@pytest.mark.slow
def test_the_survey_tells_a_faithful_port_from_one_with_another_activation(uncompiled, tmp_path):
    from benchmarks import mlx_survey

    assert {"gemma", "qwen2"} <= set(mlx_survey.in_both())
    assert mlx_survey.tried("qwen2", tmp_path)[0] == "agrees"
    outcome, result = mlx_survey.tried("gemma", tmp_path)
    assert outcome == "differs" and "nn.gelu(" in result.first.port.source
