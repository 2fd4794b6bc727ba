"""A verdict covers all that it claims."""

from types import SimpleNamespace

import numpy as np
import pytest

from triptych import InputError, diff

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((4, 16), np.float32)
A, B, C = RANDOM.standard_normal((3, 16, 16), np.float32) / 4
HEAD = RANDOM.standard_normal((16, 50257), np.float32)
IDS = np.array([11, 22, 33, 0])


def states(x):
    first = np.tanh(x @ A)
    last = np.tanh(first @ B)
    return {"last_hidden_state": last, "hidden_states": (x, first, last)}


def spans(x):
    return {"start_logits": x @ A, "end_logits": x @ B}


def with_loss(x):
    return {"loss": (x @ A).mean(), "logits": x @ A}


def masked(fill):
    return lambda x: np.where(np.arange(16) > 3, np.float32(fill), x @ A)


def kinds(result):
    return [pattern.kind for pattern in result.patterns]


WRONG = {
    "ids one too low": (lambda x: (x @ HEAD).argmax(-1), lambda x: (x @ HEAD)[:, 1:].argmax(-1), X),
    "ids one too high": (lambda x: (x @ HEAD).argmax(-1), lambda x: (x @ HEAD).argmax(-1) + 1, X),
    "another end token": (lambda i: np.where(i, i, 128009), lambda i: np.where(i, i, 128001), IDS),
    "ids as floats": (lambda i: np.float32(i + 128000), lambda i: np.float32(i + 128001), IDS),
    "ids past float64": (lambda i: i + 2**60, lambda i: i + 2**60 + 1, IDS),
    "a reversed list": (lambda i: i.tolist(), lambda i: i.tolist()[::-1], IDS),
    "a short list": (lambda i: i.tolist(), lambda i: i.tolist()[:2], IDS),
    "a text": (lambda i: (i, "cat"), lambda i: (i, "cot"), IDS),
    "an attribute": (
        lambda x: (x, SimpleNamespace(k=x @ A)),
        lambda x: (x, SimpleNamespace(k=x)),
        X,
    ),
    "a skipped layer": (states, lambda x: np.tanh(x @ A), X),
    "the input": (states, lambda x: x, X),
    "swapped spans": (spans, lambda x: {"start": x @ B, "end": x @ A}, X),
    "a swapped tuple": (spans, lambda x: (x @ B, x @ A), X),
    "an output left out": (with_loss, lambda x: {"logits": x @ A}, X),
    "an output added": (lambda x: x @ A, with_loss, X),
    "another shape": (lambda x: x.sum(1), lambda x: x.sum(1, keepdims=True), X),
    "empty outputs": (lambda x: x[x > 99] * 2, lambda x: x[x > 99] * 3, X),
    "below -1e8": (lambda x: -(x * x).sum() * 1e8, lambda x: -(x * x).sum() * 5e8, X),
    "all masked": (lambda x: x * 0 - 1e9, lambda x: x * 0 - np.inf, X),
    "beside a fill": (masked(-1e9), lambda x: masked(-1e9)(x * 1.001), X),
    "an infinite logit": (masked(0), masked(np.inf), X),
    "the identity as a probe": (lambda x: np.tanh(x @ A), lambda x: np.tanh(x @ A.T), np.eye(16)),
}
RIGHT = {
    "a list and an array": (lambda i: i.tolist(), lambda i: i.copy(), IDS),
    "nested lists of floats": (lambda x: (x @ A).tolist(), lambda x: x @ A, X),
    "ids and floats": (lambda i: i, lambda i: np.float32(i), IDS),
    "shorter names": (spans, lambda x: {"end": x @ B, "start": x @ A}, X),
    "a dict and a tuple": (spans, lambda x: (x @ A, x @ B), X),
    "shapes that tell": (with_loss, lambda x: (x @ A, (x @ A).mean()), X),
    "no batch axis": (lambda x: x[None] @ A, lambda x: x @ A, X),
    "another fill": (masked(-1e9), masked(-np.inf), X),
    "complex numbers": (np.fft.rfft, lambda x: np.fft.fft(x)[:, :9], X),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_port_does_not_agree(case):
    result = diff(*WRONG[case])
    assert not result.ok and repr(result).startswith("The models do not agree")


@pytest.mark.parametrize("case", RIGHT)
def test_a_right_port_agrees(case):
    result = diff(*RIGHT[case])
    assert result.ok and result.error <= result.tolerance


def test_the_outputs_to_compare_can_be_chosen():
    assert "outputs='logits'" in diff(with_loss, lambda x: x @ A, X).patterns[0].text
    result = diff(with_loss, lambda x: x @ A, X, outputs="logits")
    assert result.ok and "the original's loss" in result.notes[0]
    assert diff(with_loss, lambda x: (x @ A, [x.T, x.T]), X, outputs="logits").ok
    assert diff(lambda x: x @ A, with_loss, X, outputs="logits").ok
    assert not diff(with_loss, lambda x: x @ A, X, outputs=["logits", "loss"]).ok
    assert not diff(states, lambda x: np.tanh(x @ A), X, outputs="last_hidden_state").ok
    with pytest.raises(InputError, match="did you mean 'logits'"):
        diff(with_loss, with_loss, X, outputs="logit")


def test_outputs_that_could_pair_either_way_are_not_guessed_at():
    def port(x):
        return {"from": x @ A, "to": x @ B}

    assert kinds(diff(spans, port, X)) == ["ambiguous"]
    assert diff(spans, port, X, outputs={"start_logits": "from", "end_logits": "to"}).ok
    assert not diff(spans, port, X, outputs={"start_logits": "to", "end_logits": "from"}).ok


@pytest.mark.parametrize("finish", [lambda x, choice: choice, lambda x, choice: x + C[choice]])
def test_a_near_tie_is_shown_to_be_one_and_excuses_nothing_else(finish):
    x = X.copy()
    x[0, :2] = 5.1, np.nextafter(np.float32(5.1), np.float32(6))

    def choosing(nudge, last=0):
        gains = np.float32([nudge] + [1] * 15)
        shift = np.array([0, 0, 0, last])
        return lambda x: finish(x, (np.argmax(x * gains * 1.1, -1) + shift) % 16)

    original, flipped = choosing(1), choosing(1 + 2e-7)
    assert not np.array_equal(original(x), flipped(x))
    result = diff(original, flipped, x)
    assert result.ok and result.tolerance < 1e-5 and "near tie" in result.verdict
    assert not diff(original, choosing(1 + 2e-7, last=1), x).ok


def test_a_huge_token_hides_no_error_in_another():
    gains = np.float32([[5000], [1], [1], [1]])
    slip = np.float32([[1], [1], [1.02], [1]])
    result = diff(lambda x: x @ A * gains, lambda x: x @ A * (gains * slip), X)
    assert not result.ok and result.error == pytest.approx(0.02, rel=0.01)


def test_the_limit_that_a_pass_states_is_true():
    results = [
        diff(lambda x: x @ A + B[0], lambda x, gain=gain: x @ A + B[0] * gain, X)
        for gain in (1 + slip for slip in (0, 1e-6, 1e-5, 2e-4, 1e-2))
    ]
    assert results[0].ok and not results[-2].ok
    assert all(result.ok == (result.error <= result.tolerance) for result in results)
    assert all(result.ok for result in results if result.error <= results[0].tolerance)


STEPS = [
    lambda x, w: x @ w,
    lambda x, w: x @ w.T,
    lambda x, w: np.tanh(x),
    lambda x, w: np.maximum(x, 0),
    lambda x, w: x + w[0],
    lambda x, w: x * w[1],
    lambda x, w: x.T,
    lambda x, w: x[::-1],
    lambda x, w: x + x @ x.T @ x / 8,
    lambda x, w: x.cumsum(0),
    lambda x, w: x - x.mean(-1, keepdims=True),
    lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5),
    lambda x, w: np.where(np.tri(len(x), dtype=bool), x, -1e9).clip(-2, 2),
    lambda x, w: np.exp(np.tanh(x)) / np.exp(np.tanh(x)).sum(-1, keepdims=True),
    lambda x, w: w[np.argmax(x, -1)],
]


def program(steps, weights):
    def run(x):
        for step, w in zip(steps, weights, strict=True):
            x = STEPS[step](x, w)
        return x

    return run


@pytest.mark.parametrize("seed", range(40))
def test_diff_passes_an_equal_random_program_and_fails_an_altered_one(seed):
    random = np.random.default_rng(seed)
    size, length, dtype = random.integers(2, 7), random.integers(1, 7), random.choice(["f4", "f8"])
    weights = list(random.standard_normal((length, size, size)).astype(dtype))
    probes = random.standard_normal((size, size)), np.eye(size), np.ones((size, size))
    x = probes[random.choice(3, p=[0.6, 0.3, 0.1])].astype(dtype)
    steps = random.integers(len(STEPS), size=length)
    original = program(steps, weights)
    assert diff(original, program(steps, [w.copy() for w in weights]), x).ok
    for _ in range(20):
        others = steps.copy()
        others[random.integers(length)] = random.integers(len(STEPS))
        altered = program(others, weights)
        if not np.allclose(original(x), altered(x), rtol=0.01, atol=0.01):
            result = diff(original, altered, x)
            assert not result.ok and repr(result).startswith("The models do not agree")
            break
