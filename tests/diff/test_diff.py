"""`diff` passes correct ports, and names the line of a faulty one."""

import inspect
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import triptych
from triptych import InputError, assert_same, diff

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 6, 8)).astype(np.float32)
IDS = np.array([[3, 5, 7, 2, 9, 4], [6, 1, 8, 0, 0, 0]])
W, V = (RANDOM.standard_normal((8, 8)).astype(np.float32) / 3 for _ in range(2))
TABLE = RANDOM.standard_normal((10, 8)).astype(np.float32)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8, elementwise_affine=False)
        self.key, self.value = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
        self.load_state_dict({"key.weight": torch.tensor(W), "value.weight": torch.tensor(V)})

    def forward(self, x):
        x = self.norm(x)
        return torch.tanh(self.key(x)) * self.value(x)


def in_numpy(eps=1e-5, **changed):
    weights = {"wk": W.T, "wv": V.T} | changed

    def forward(x):
        centred = x - x.mean(-1, keepdims=True)
        variance = (centred**2).mean(-1, keepdims=True)
        x = centred / np.sqrt(variance + eps)
        keys = x @ weights["wk"]
        return np.tanh(keys) * (x @ weights["wv"])

    return forward


def suspects(result):
    return [(note.kind, note.original, note.port) for note in result.weights if note.suspect]


def test_a_correct_port_agrees_and_its_weights_are_paired():
    result = diff(Net(), in_numpy(), X)
    assert result.ok and result.error < 1e-6 and result.first is None
    assert [(note.kind, note.original, note.port) for note in result.weights] == [
        ("transposed", "key.weight", "weights.wk"),
        ("transposed", "value.weight", "weights.wv"),
    ]


def test_a_smaller_epsilon_is_found_at_the_norm_on_both_sides():
    result = diff(Net(), in_numpy(eps=1e-6), X)
    assert not result.ok and result.error < 1e-4
    lines, start = inspect.getsourcelines(Net.forward)
    first = json.loads(json.dumps(result.to_dict()))["first"]
    assert lines[first["original"]["line"] - start].strip() == "x = self.norm(x)"
    assert (first["original"]["file"], first["original"]["module"]) == (__file__, "norm")
    assert "variance + eps" in first["port"]["source"]
    assert "variance" in result.last.port.source
    assert repr(result).startswith("The models do not agree") and repr(result).count("\n") < 24


@pytest.mark.parametrize(
    ("weights", "kind"),
    [
        ({"wk": W}, "transposed"),
        ({"wk": W.T.astype(np.float16).astype(np.float32)}, "rounded"),
        ({"wk": TABLE[:8]}, "never loaded"),
        ({"wk": V.T, "wv": W.T}, "swapped"),
    ],
)
def test_a_loaders_slip_is_named_with_the_line_that_reads_the_weight(weights, kind):
    result = diff(Net(), in_numpy(**weights), X)
    assert result.first.port.source.startswith("keys =")
    assert (suspects(result)[0][0], suspects(result)[0][2]) == (kind, "weights.wk")


def test_packed_split_and_unused_weights_are_told_apart():
    packed, spare = np.hstack([W, V]), {"w": W, "v": V}
    result = diff(lambda x: x @ W + x @ V, lambda x: sum(np.split(x @ packed, 2, -1)), X)
    assert result.ok and [(n.kind, n.detail) for n in result.weights] == [
        ("packed", "[:, 0:8]"),
        ("packed", "[:, 8:16]"),
    ]
    result = diff(lambda x: np.prod(np.split(x @ packed, 2, -1), 0), lambda x: x @ W * (x @ V), X)
    assert result.ok and {note.kind for note in result.weights} == {"split"}
    result = diff(lambda x: x @ W @ V, lambda x: x @ spare["w"], X)
    assert suspects(result) == [("never used", "V", "spare.v")]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda y: y * 1.5, "constant factor of 1.5"),
        (lambda y: y + 0.25, "constant offset of 0.25"),
        (lambda y: y.swapaxes(1, 2).reshape(y.shape), "reshape(2, 6, 8).transpose(0, 2, 1)"),
        (lambda y: y.swapaxes(0, 1), "transpose(1, 0, 2)"),
        (lambda y: y.astype(np.float16).astype(np.float32), "half precision (float16)"),
        (lambda y: y.cumsum(1), "right at position 0 only"),
        (lambda y: y * (IDS > 0)[..., None], "wrong at padding only"),
        (lambda y: np.where(y > 1, np.nan, y), "NaN"),
        (lambda y: y + np.random.rand(), "random between calls"),
    ],
)
def test_the_look_of_a_difference_is_put_into_words(change, words):
    result = diff(lambda ids: TABLE[ids] @ W, lambda ids: change(TABLE[ids] @ W), IDS)
    assert not result.ok
    assert words in " ".join(pattern.text for pattern in result.patterns)


def test_small_values_are_not_taken_for_a_multiple_of_unrelated_large_ones():
    result = diff(lambda x: x + 5, lambda x: (x**2 + 5) / 1000, X)
    assert not result.ok and not any("factor" in pattern.kind for pattern in result.patterns)


def test_an_honest_bfloat16_port_passes_and_a_faulty_one_does_not():
    half = Net().to(torch.bfloat16)
    result = diff(Net(), half, X)
    assert result.ok and result.error > 1e-3
    half.value.weight.data = half.value.weight.data.T
    assert diff(Net(), half, X).first.port.module == "value"


def test_the_tolerance_follows_the_noise_of_an_ill_conditioned_model():
    def fast_variance(x):
        mean = x.mean(-1, keepdims=True)
        return (x - mean) / np.sqrt((x**2).mean(-1, keepdims=True) - mean**2 + 1e-5)

    result = diff(Net().norm, fast_variance, X + 100)
    assert result.ok and result.error > 1e-4


@pytest.mark.parametrize("scale", [0.5, 0.8, 0.9, 1.1, 1.25, 1.5])
def test_a_slight_fault_is_found_whatever_the_inputs_and_rounding_is_not(scale):
    assert diff(Net(), in_numpy(), scale * X).ok
    assert not diff(Net(), in_numpy(eps=1e-6), scale * X).ok


def test_an_offset_is_measured_from_the_originals_first_value_that_differs():
    result = diff(in_numpy(), in_numpy(eps=1e-6), X / 10)
    assert "offset of -9e-06" in result.patterns[0].text


def test_one_tokens_huge_activations_do_not_loosen_the_others_tolerance():
    def norm(eps):
        return lambda x: x / np.sqrt((x**2).mean(-1)[..., None] + eps)

    x = X / 10
    x[:, 0, 0] = 3e4
    result = diff(norm(1e-5), norm(1e-6), x)
    assert not result.ok and result.tolerance < 1e-5


def test_a_table_that_was_computed_in_another_precision_is_no_fault():
    rates = 1e4 ** -np.linspace(0, 1, 8)
    wide = np.sin(np.arange(512)[:, None] * rates).astype(np.float32)
    narrow = np.sin(np.arange(512, dtype=np.float32)[:, None] * rates.astype(np.float32))
    x = RANDOM.standard_normal((512, 8)).astype(np.float32)
    result = diff(lambda x: (x + wide) @ W, lambda x: (x + narrow) @ W, x)
    assert result.ok and result.error > 5e-7


def test_jax_is_seen_through_jit_scan_vmap_and_remat():
    def port(activation):
        @jax.checkpoint
        def layer(x, w):
            h = x @ w
            return activation(h), None

        stack = jnp.stack([W, V])
        return jax.jit(jax.vmap(lambda x: jax.lax.scan(layer, x, stack)[0]))

    def original(x):
        return torch.tanh(torch.tanh(x @ torch.tensor(W)) @ torch.tensor(V))

    assert_same(original, port(jnp.tanh), X, frameworks=("torch", "jax"))
    with pytest.raises(AssertionError, match=r"return activation\(h\)"):
        assert_same(original, port(jnp.sin), X, frameworks=("torch", "jax"))


def test_fused_attention_is_opened_up():
    def by_hand(x):
        scores = x @ x.swapaxes(1, 2) / 8**0.5
        scores = np.where(np.tri(6, k=1, dtype=bool), scores, -1e9)
        shares = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
        return shares @ x

    result = diff(lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), by_hand, X)
    assert "np.tri" in result.first.port.source


def test_nested_outputs_and_keyword_inputs_are_paired():
    def original(x, *, scale):
        return {"states": (x @ W * scale, x @ V), "extra": x.sum(0)}

    options = {"kwargs": {"scale": 2.0}, "outputs": "states"}
    result = diff(original, lambda x, scale: [x @ W * scale, x @ V], X, **options)
    assert result.ok and "extra" in result.notes[0]
    result = diff(original, lambda x, scale: [x @ W * scale, x @ W], X, **options)
    assert (result.ok, result.output) == (False, "states.1")


def test_neither_model_nor_the_inputs_are_changed():
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout())
    weights, x, state = {"w": W}, X.copy(), torch.get_rng_state()

    def port(x):
        x *= 2
        return x @ weights["w"]

    assert not diff(model, port, x).ok
    assert model.training and not model[0].running_mean.any() and model[0].num_batches_tracked == 0
    assert weights["w"] is W and np.array_equal(x, X) and torch.get_rng_state().equal(state)
    assert type(np.zeros(1)) is np.ndarray and inspect.isbuiltin(np.zeros)


def test_a_model_is_run_by_one_of_ours():
    result = diff("tiny", "tiny", IDS + 1, IDS + 1, frameworks=("torch", "numpy"))
    assert result.ok and len(result.weights) == len(
        triptych.init_weights(triptych.load_config("tiny"))
    )


def test_a_gradient_that_one_side_stops_is_named():
    def port(stop):
        wk, wv = jnp.asarray(W.T), jnp.asarray(V.T)

        def forward(x):
            x = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5)
            keys = jax.lax.stop_gradient(x @ wk) if stop else x @ wk
            return jnp.tanh(keys) * (x @ wv)

        return forward

    model = Net()
    result = diff(model, port(False), X, gradients=True)
    assert result.ok and result.gradients.compared == 3 and model.key.weight.grad is None
    result = diff(model, port(True), X, gradients=True)
    assert not result.ok and result.gradients.differing == ("wk", "input 0")
    assert "stop_gradient" in result.first.port.source


def test_a_wrong_hand_written_gradient_is_named():
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.y = torch.tanh(x)
            return context.y.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient * (1 - context.y)

    class Port(Net):
        def forward(self, x):
            x = self.norm(x)
            return Tanh.apply(self.key(x)) * self.value(x)

    result = diff(Net(), Port(), X, gradients=True)
    assert result.first.port.source == "return gradient * (1 - context.y)"
    assert "torch.tanh" in result.first.original.source


@pytest.mark.parametrize(
    ("port", "options", "message"),
    [
        (lambda x: 1 / 0, {}, "the port raised ZeroDivisionError"),
        (lambda x: None, {}, "returned no array"),
        (lambda x: x, {"gradients": True}, "NumPy, which has no gradients"),
        (lambda x: x, {"frameworks": ("torch", "jaxx")}, "did you mean 'jax'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(port, options, message):
    with pytest.raises(InputError, match=message):
        diff(Net(), port, X, **options)


def test_a_model_whose_logits_cannot_fit_is_refused_before_either_side_runs(monkeypatch):
    monkeypatch.setattr("triptych.system.container.memory_left", lambda: 10**9)
    ids = np.ones((200_000, 8), np.int8)
    with pytest.raises(InputError, match=r"^this needs about .* smaller batch"):
        diff(lambda *_: 1 / 0, "tiny", ids, ids)


def test_a_side_with_a_result_too_large_to_record_is_judged_by_its_outputs(monkeypatch):
    monkeypatch.setattr("triptych.system.container.memory_left", lambda: 10**9)
    result = diff(lambda x: np.broadcast_to(x, (10**6, *X.shape))[0], lambda x: x, X)
    assert result.ok and "too large to record" in result.notes[0]
