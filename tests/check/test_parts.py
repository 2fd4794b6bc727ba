"""Every part gets a right verdict, whether or not the check knows faults of it."""

import numpy as np
import pytest

import impl_numpy
import triptych
from benchmarks.faulty_llamas import LLAMA
from impl_numpy.modern.delta import delta_rule
from tests.configs import COVERING
from triptych.models.running.backends import get_backend
from triptych.verify.check.altered import Altered
from triptych.verify.check.faults import FAULTS, changed
from triptych.verify.check.faults.fault import everywhere
from triptych.verify.check.faults.place import Impossible
from triptych.verify.check.isolation import ProbeSet
from triptych.verify.check.probes import Sizes

ONE = LLAMA.replace(num_decoder_layers=1, max_len=24)
LATENT = {"num_kv_heads": None, "d_latent": 14, "d_query_latent": 10, "d_shared_key": 4}
DELTA = {"mixer_pattern": "d"}
EXPERTS = {"num_experts": 4, "d_expert": 9}
LABELS = {"task_head": "sequence", "labels": ("a", "b", "c")}
CONFIGS = [config.replace(max_len=min(config.max_len, 48)) for config, _ in COVERING]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def altering(change=lambda model: None, **fields):
    """Our model, built with other fields and then changed."""

    def forward(config, weights, src, tgt):
        config = config.replace(**fields)
        kept = {name: weights[name] for name in triptych.init_weights(config)}
        model = impl_numpy.Transformer.from_weights(config, kept)
        change(model)
        return model(src, tgt)

    return forward


def mixer(model):
    return model.decoder.layers[0].self_attention


@pytest.mark.parametrize("config", [*CONFIGS[:3], *map(slow, CONFIGS[3:])])
def test_a_correct_port_in_another_framework_agrees(config):
    torch = get_backend("torch")

    def forward(config, weights, src, tgt):
        return torch.build(config, weights)(
            *(x if x is None else torch.array(x) for x in (src, tgt))
        )

    result = triptych.check(forward, config)
    assert (result.ok, result.causes) == (True, ())
    assert result.error <= result.tolerance


@pytest.mark.parametrize("config", [CONFIGS[0], *map(slow, CONFIGS[1:6])])
def test_a_fault_leaves_the_reference_as_it_was(config):
    probe = ProbeSet(config, Sizes(5, 5, 5), dict).ordinary
    ids = probe.ids.get("encoder"), probe.ids.get("decoder")
    expected = impl_numpy.Transformer.from_weights(config, probe.weights)(*ids)
    before, moved = Altered({}, probe).output(), 0
    harmless = everywhere(config, {next(x for x in FAULTS if x.cause == "softmax-axis"): None})
    for fault in FAULTS:
        for value in list(fault.values(config))[:2]:
            variant = changed(config, {}, everywhere(config, {fault: value}))
            try:
                moved += not np.allclose(Altered(variant, probe).output(), before, atol=1e-4)
            except Impossible:
                continue
    assert moved > 20
    for variant in ({}, harmless):
        actual = Altered(variant, probe).output()
        actual = actual if expected.ndim == 3 else actual[:, 0]
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("part", "ignored"),
    [
        ({}, {"attention_sinks": True}),
        slow({}, {"attention_gate": True}),
        slow({}, {"residual_scale": 0.4}),
        slow({}, {"embedding_scale": 3.0}),
        ({"num_decoder_layers": 2}, {"rotary_pattern": "rn"}),
        slow(LATENT, {"latent_norm_eps": 1e-6}),
        slow(EXPERTS, {"router_scores": "sigmoid"}),
        slow(EXPERTS, {"selection_bias": True}),
        slow(EXPERTS, {"expert_scale": 2.5}),
        slow(EXPERTS, {"d_shared_expert": 7}),
        slow(EXPERTS, {"expert_groups": 2}),
        slow(LABELS, {"pooler": "tanh"}),
    ],
    ids=" ".join,
)
def test_a_setting_that_the_port_ignores_is_named(part, ignored):
    usual = {field: getattr(ONE, field) for field in ignored}
    config = ONE.replace(**part, **ignored)
    result = triptych.check(altering(**usual), config)
    assert (result.ok, len(result.causes), result.unexplained) == (False, 1, None)
    assert triptych.check(altering(**usual), config.replace(**result.settings)).ok


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        (LATENT, lambda model: setattr(mixer(model).kernel, "scale", 8**-0.5), "attention-scale"),
        slow(LATENT, lambda model: setattr(mixer(model).rotary, "halves", False), "rotary"),
        slow(DELTA, lambda model: setattr(mixer(model).heads_norm, "eps", 1e-6), "layer-norm-eps"),
        slow(
            DELTA,
            lambda model: vars(x := mixer(model)).update(query=x.key, key=x.query),
            "swapped-weights",
        ),
        (
            {"gate_limit": 7.0},
            lambda model: setattr(model.decoder.layers[0].feed_forward, "limit", np.inf),
            "gate",
        ),
        slow(
            LABELS | {"output_bias": True},
            lambda x: setattr(x.head.labels, "bias", None),
            "missing-bias",
        ),
    ],
)
def test_a_common_mistake_is_named_in_any_part(part, change, cause):
    result = triptych.check(altering(change), ONE.replace(**part))
    assert ([x.id for x in result.causes], result.unexplained) == ([cause], None)


def fading_twice(model):
    mixer(model).kernel = lambda q, k, v, decay, *rest: delta_rule(q, k, v, 2 * decay, *rest)


def pooling_by_mean(model):
    head = model.head
    model.head = lambda states, _: head.labels(states.mean(axis=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "change", "words"),
    [(DELTA, fading_twice, "the gated delta rule"), (LABELS, pooling_by_mean, "the task head")],
)
def test_it_says_within_which_part_it_cannot_name_a_mistake(part, change, words):
    result = triptych.check(altering(change), ONE.replace(**part))
    assert (result.ok, result.causes) == (False, ())
    assert result.unexplained
    assert f"cannot name a mistake within {words}." in result.notes[0]
