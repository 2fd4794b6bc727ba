"""Each kind of module, on a real architecture. `benchmarks.porting` tries many more faults."""

import pytest

from benchmarks.ports.faults import FAULTS, planted
from benchmarks.ports.originals import original
from triptych import capture, diff

CASES = {
    "llama_torch": (
        "gain never loaded",
        "blocks.0.norm2",
        "model.layers.0.post_attention_layernorm",
    ),
    "bert_nnx": ("tanh GELU", "layers.0", "encoder.layer.0.intermediate.intermediate_act_fn"),
    "convnet_linen": ("groups", "residual.norm", "norm"),
    "lstm_equinox": ("forget bias", "forwards", "lstm"),
}


@pytest.mark.parametrize(
    "port", ["llama_torch", *(pytest.param(x, marks=pytest.mark.slow) for x in list(CASES)[1:])]
)
def test_a_port_passes_and_its_fault_is_placed_in_both_models(port):
    model, weights, inputs = original(port.partition("_")[0])
    recorded = capture(model, *inputs, gradients=True)
    assert diff(recorded, planted(port)[0].build(weights), gradients=True).ok
    whole = diff(recorded, model)  # with its cache, which is compared only if both return it
    assert whole.ok and not whole.notes
    fault, *modules = CASES[port]
    faulty, lines = planted(port, FAULTS[port][fault])
    first = diff(recorded, faulty.build(weights)).first
    assert first.port.line in lines
    assert [first.port.module, first.original.module] == modules


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("rotary pairs", "rotary pairs"),
        ("groups across heads", "tiled heads"),
        ("GELU for SiLU", ""),
    ],
)
def test_a_slip_among_grouped_heads_and_experts_is_placed_and_named(fault, kind):
    model, weights, inputs = original("grouped")
    faulty, lines = planted("grouped_torch", FAULTS["grouped_torch"][fault])
    result = diff(model, faulty.build(weights), *inputs)
    assert result.first.port.line in lines
    assert "".join(pattern.kind for pattern in result.patterns[:1]) == kind
