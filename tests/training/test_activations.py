"""The closed forms of triptych/sizing/activations.py, against what PyTorch really holds."""

import pytest
import torch
import torch.nn.functional as F

from impl_torch import Transformer
from tests.support import TINY
from triptych.sizing.activations import saved_activations, working_bytes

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


@pytest.mark.parametrize("changes", VARIANTS.values(), ids=VARIANTS)
@pytest.mark.parametrize(("dtype", "batch_size"), [("float32", 3), ("float64", 1)])
def test_the_count_is_to_the_byte_what_autograd_saves(changes, dtype, batch_size):
    config = TINY.replace(**changes)
    model = Transformer(config).to(getattr(torch, dtype))
    saved = {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = model(**inputs(config, batch_size, 7, 5))
        if config.has_decoder:
            output.log_softmax(dim=-1)
    for parameter in model.parameters():
        saved.pop(parameter.data_ptr(), None)
    expected = sum(storage.nbytes() for storage in saved.values())
    assert saved_activations(config, batch_size, 7, 5, dtype).total == expected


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
