"""The closed forms of triptych/models/costs/activations.py, against what PyTorch really holds."""

from functools import partial
from weakref import WeakSet

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from impl_torch import Transformer
from tests.configs import GENERATED
from tests.support import TINY, preset
from triptych.models.costs.activations import saved_activations, working_bytes

VARIANTS = {
    "paper": {},
    "no dropout": {"dropout": 0.0},
    "pre-norm": {"norm_first": True, "final_norm": True, "tie_embeddings": "decoder"},
    "bart": {"positions": "learned", "embedding_norm": True, "activation": "gelu"},
    "bert": {"num_decoder_layers": 0, "positions": "learned", "type_vocab_size": 2},
    "gpt": {"num_encoder_layers": 0, "norm_first": True, "activation": "silu"},
}


def inputs(config, batch_size, src_len, tgt_len):
    lengths = {"encoder": ("src", src_len), "decoder": ("tgt", tgt_len)}
    return {
        side: torch.ones(batch_size, length, dtype=torch.long)
        for side, length in map(lengths.get, config.stacks)
    }


CONFIGS = [TINY.replace(**changes) for changes in VARIANTS.values()] + [x for x, _ in GENERATED]
LLAMA = preset("modern").replace(window=None)


class Saved:
    """It lives as long as the part of the graph that saved the tensor."""

    def __init__(self, tensor, everything):
        self.storage = tensor.untyped_storage()
        everything.add(self)


def saved_bytes(model, batch_size, src_len, tgt_len):
    alive = WeakSet()
    with torch.autograd.graph.saved_tensors_hooks(partial(Saved, everything=alive), id):
        output = model(**inputs(model.config, batch_size, src_len, tgt_len))
        has_logits = model.config.predicts_tokens or model.config.num_labels
        output = output.log_softmax(dim=-1) if has_logits else output
    sizes = {saved.storage.data_ptr(): saved.storage.nbytes() for saved in alive}
    weights = {parameter.data_ptr() for parameter in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize(("dtype", "batch_size"), [("float32", 3), ("float64", 1)])
def test_the_count_is_to_the_byte_what_autograd_saves(config, dtype, batch_size):
    model = Transformer(config).to(getattr(torch, dtype))
    expected = saved_bytes(model, batch_size, 7, 5)
    assert saved_activations(config, batch_size, 7, 5, dtype).total == expected


class FusedKernel(torch.nn.Module):
    def forward(self, query, key, value, *_):
        heads = (x.transpose(1, 2) for x in (query, key, value))
        result = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return result.transpose(1, 2), None


def fused(model):
    for module in [module for module in model.modules() if hasattr(module, "kernel")]:
        module.kernel = FusedKernel()
    return model


def recomputing(model):
    for layer in (x for stack in model.config.stacks for x in getattr(model, stack).layers):
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    return model


@pytest.mark.parametrize("config", [TINY, LLAMA], ids=["paper", "modern"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_fused_attention_saves_to_the_byte_what_is_counted(config, dtype):
    model = fused(Transformer(config).to(getattr(torch, dtype)))
    assert saved_activations(config, 3, 7, 5, dtype, fused=True).total == saved_bytes(
        model, 3, 7, 5
    )


def peak_bytes(work):
    """From the allocator's own record of each allocation and release."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(sizes).cumsum(0).max())


@pytest.mark.parametrize(
    ("changes", "length"),
    [({}, 64), ({"d_ff": 512}, 16), ({"tgt_vocab_size": 2000, "tie_embeddings": "decoder"}, 16)],
    ids=["attention is widest", "feed-forward is widest", "output is widest"],
)
def test_the_estimates_of_peak_memory_are_upper_bounds_and_near(changes, length):
    config = TINY.replace(**changes)
    model, batch = Transformer(config), inputs(config, 16, length, length)
    sizes = (config, 16, length, length, "float32")

    with torch.no_grad():
        assert 0.8 < peak_bytes(lambda: model(**batch)) / working_bytes(*sizes) <= 1

    def train():
        F.cross_entropy(model(**batch).flatten(0, 1), batch["tgt"].flatten()).backward()

    train()  # so that the gradients, which are counted apart, exist
    assert 0.8 < peak_bytes(train) / (saved_activations(*sizes).total + working_bytes(*sizes)) <= 1


@pytest.mark.parametrize(
    "changes",
    [
        {"d_latent": 32, "d_shared_key": 64, "value_head_size": 128, "num_kv_heads": None},
        {"mixer_pattern": "d", "delta_heads": 8, "delta_value_size": 64},
        {"attention_gate": True, "attention_sinks": True},
        {"num_experts": 4, "experts_per_token": 4, "d_shared_expert": 2048, "gate_limit": 7.0},
    ],
    ids=["latent", "delta", "gate and sinks", "experts"],
)
def test_the_temporaries_of_each_part_are_bounded_from_above_and_near(changes):
    config = LLAMA.replace(num_decoder_layers=2, tgt_vocab_size=16, d_ff=32, **changes)
    model, batch = Transformer(config), inputs(config, 2, 128, 128)
    with torch.no_grad():
        peak = peak_bytes(lambda: model(**batch))
    assert 0.75 < peak / working_bytes(config, 2, 128, 128, "float32") <= 1


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
def test_the_estimate_of_a_modern_training_step_is_an_upper_bound_and_near(is_fused, recompute):
    config = LLAMA.replace(num_decoder_layers=8)
    model, batch = Transformer(config), inputs(config, 4, 64, 64)
    model = fused(model) if is_fused else model
    model = recomputing(model) if recompute else model

    def train():
        F.cross_entropy(model(**batch).flatten(0, 1), batch["tgt"].flatten()).backward()

    train()
    sizes = (config, 4, 64, 64, "float32", is_fused)
    estimate = saved_activations(*sizes, recompute).total + working_bytes(*sizes)
    assert 0.75 < peak_bytes(train) / estimate <= 1
