import os
import subprocess
import sys
from collections import Counter
from importlib import import_module

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import impl_torch
from tests.configs import COVERING, GENERATED, VARIANTS
from tests.support import preset, run_cli
from triptych import count, init_weights
from triptych.models.generation.beam_cache import BeamCache
from triptych.models.running.backends import get_backend
from triptych.models.running.batches import random_batch
from triptych_specs.layers import describe_layers

BIASES = dict.fromkeys(["attention_bias", "feed_forward_bias", "output_bias"], True)
TUTORIAL = preset("tutorial").replace(src_vocab_size=700, tgt_vocab_size=900)
TUTORIAL_TOTAL = 44_070_912 + 1024 * 900 + 512 * 700


@pytest.mark.parametrize(
    ("config", "total"),
    [
        (TUTORIAL, TUTORIAL_TOTAL),
        (TUTORIAL.replace(**BIASES), TUTORIAL_TOTAL + 67_584 + 900),
        (preset("base"), 63_082_496),
        (preset("big"), 214_245_376),
    ],
)
def test_known_totals(backend, config, total):
    assert count(config).parameters.total == total
    assert backend.module().count_parameters(config).total == total


def test_known_parts(backend):
    encoder = backend.module().count_parameters(preset("encoder"))
    assert (encoder.attention + encoder.feed_forward, encoder.layer_norm) == (18_902_016, 12_288)
    layer = backend.module().count_parameters(preset("encoder").replace(num_encoder_layers=1))
    assert (layer.attention, layer.feed_forward) == (787_968 + 262_656, 1_050_624 + 1_049_088)

    both = backend.module().count_parameters(preset("base").replace(final_norm=True))
    stock = torch.nn.Transformer(batch_first=True, device="meta")
    assert both.total - both.embedding == sum(p.numel() for p in stock.parameters()) == 44_140_544


def test_the_rows_split_weights_biases_and_norms():
    rows = {row.label: row for row in count("encoder").rows}
    totals = [row.total for row in rows.values()]
    assert totals[:4] == [787_968, 262_656, 1_050_624, 1_049_088]
    qkv, layer = rows["self-attention Q/K/V"], rows["one layer"]
    assert (qkv.formula, qkv.weights, qkv.biases) == ("3·d² + 3·d", 786_432, 1536)
    assert (layer.weights + layer.biases, layer.norms) == (3_150_336, 2048)
    assert count("tutorial").rows[-1].formula == "44,070,912 + 512·V_src + 1,024·V_tgt"


def test_the_printed_count_has_the_shape_walk_and_fits_80_columns():
    run = run_cli("count", "encoder", "--batch-size", 32, "--src-len", 10)
    for shape in ("[32,10,512]", "[512,64]+[64]", "[32,10,8,64]", "[32,10,2048]"):
        assert shape in run.out
    assert max(map(len, run.out.splitlines())) <= 80
    assert "The paper gives 65M" in run_cli("count", "base").out


def test_expect_names_the_fewest_conventions():
    def explain(config, total):
        found = count(config, expect=total).explanations
        return [[convention.description for convention in each] for each in found]

    assert explain(TUTORIAL, TUTORIAL_TOTAL) == [[]]
    assert explain(TUTORIAL, TUTORIAL_TOTAL + 67_584 + 900) == [["biases everywhere"]]
    assert explain(TUTORIAL, TUTORIAL_TOTAL + 2 * 1024 * 512) == [["1,024 learned positions"]]
    assert explain("encoder", 18_902_016) == [  # each of the first two is 4 d a layer
        ["no attention biases", "embeddings left out"],
        ["norms left out", "embeddings left out"],
    ]
    assert ["with final norms", "embeddings left out"] in explain("base", 44_140_544)
    assert explain("base", 63_082_496 + 2 * 37_000 * 512) == [["no tables tied"]]
    routed = preset("modern").replace(num_experts=4, router_bias=True, selection_bias=True)
    total, biases = count(routed).parameters.total, 4 * routed.num_decoder_layers
    assert ["no router bias"] in explain(routed, total - biases)
    assert ["the buffer tensors counted"] in explain(routed, total + biases)
    assert "None of the conventions" in run_cli("count", "base", "--expect", "65,000,000").out


@pytest.mark.parametrize(
    ("family", "total", "descriptions"),
    [
        ("gpt2", 163_009_536, ["no biases on Q, K and V", "no tables tied"]),
        ("gpt2", 124_412_160, ["no biases on Q, K and V"]),
        ("gpt2", 124_337_664, ["no biases", "no biases in the norms"]),
        ("bert", 109_482_240, ["with BERT's pooler"]),
    ],
)
def test_expect_explains_much_quoted_totals(tmp_path, family, total, descriptions):
    (tmp_path / "config.json").write_text(f'{{"model_type": "{family}"}}')
    (found,) = count(tmp_path, expect=total).explanations
    assert [convention.description for convention in found] == descriptions


@pytest.mark.parametrize("config", [*VARIANTS.values(), *(config for config, _ in GENERATED)])
def test_flops_and_bytes_are_what_pytorch_counts(config):
    result = count(config, batch_size=3, src_len=7, tgt_len=5)
    model, arguments = (
        impl_torch.Transformer(config).eval(),
        random_batch(config, 3, 7, 5).arguments,
    )
    with FlopCounterMode(display=False) as counter:
        output = model(**{name: torch.tensor(array) for name, array in arguments.items()})
        assert counter.get_total_flops() == result.flops["forward"]
        output.sum().backward()
    assert counter.get_total_flops() == result.flops["training_step"]

    optimizer, memory = torch.optim.Adam(model.parameters()), result.memory["float32"]
    optimizer.step()
    moments = [x for state in optimizer.state.values() for x in state.values() if x.ndim]
    assert memory["weights"] == sum(parameter.nbytes for parameter in model.parameters())
    assert memory["gradients"] == sum(parameter.grad.nbytes for parameter in model.parameters())
    assert memory["adam_state"] == sum(moment.nbytes for moment in moments)
    assert result.memory["bfloat16"]["weights"] * 2 == memory["weights"]
    if not config.has_decoder:
        return

    source = (arguments["src"], np.zeros((3, 7), bool)) if config.has_encoder else ()
    cache, ones = BeamCache(get_backend("torch"), model, 3, 5, *source), np.ones((3, 4), int)
    cache.step(ones, ones, ones == 0)
    with FlopCounterMode(display=False) as counter:
        cache.step(ones[:, :1], ones[:, :1], ones[:, :1] == 0)
    assert counter.get_total_flops() == result.flops["decoding_step"]


@pytest.mark.parametrize("impl", ["torch", "numpy", pytest.param("flax", marks=pytest.mark.slow)])
@pytest.mark.parametrize("config", [config for config, _ in COVERING if config.predicts_tokens])
def test_the_state_is_to_the_byte_what_the_cache_holds(impl, config):
    backend, rows, length = get_backend(impl), 2, 6  # which is past every window
    source = {"src": np.ones((rows, 4), int), "src_padding": np.zeros((rows, 4), bool)}
    with backend.running():
        model = backend.build(config, init_weights(config))
        cache = import_module(f"impl_{impl}.cache").Cache(
            model, length, **source if config.has_encoder else {}
        )
        ones = np.ones((rows, length), int)
        cache.step(ones, ones, np.zeros((rows, 1, length, length), bool), 1)
    held = Counter()
    for layer, states in zip(describe_layers(config, "decoder"), cache.layers, strict=True):
        for kind, state in zip((layer.state.kind, "source"), states, strict=True):
            held[kind] += sum(array.nbytes for array in state.arrays) if state else 0
    result = count(config, batch_size=rows, src_len=4, tgt_len=length)
    assert {kind: state["float32"] for kind, state in result.state.items()} == +held
    assert result.memory["float32"]["kv_cache"] == held.total()


def test_a_quadrillion_parameters_are_counted_with_no_framework_imported():
    script = """
import atexit, sys
from triptych.cli import main
atexit.register(lambda: print({"torch", "jax", "numpy"} & set(sys.modules)))
main(["count", "encoder", "--set", "num_encoder_layers=1000000000", "--expect", "7"])
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert f"{10**9 * (3_150_336 + 2048) + 5_120_000:,} parameters" in output
    assert output.endswith("set()\n")


def test_an_ascii_terminal_and_a_closed_pipe_are_no_crash():
    command = [sys.executable, "-m", "triptych", "count", "tiny"]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert b"parameters" in output
    reader, writer = os.pipe()
    os.close(reader)
    run = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (run.returncode, run.stderr) == (141, b"")


def test_sizes_must_fit_the_model():
    run_cli("count", "tiny", "--src-len", 65).assert_refused("src_len is 65", "max_len is 64")
    run_cli("count", "tiny", "--batch-size", 0).assert_refused("batch_size", "at least 1")
