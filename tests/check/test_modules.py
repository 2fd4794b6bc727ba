"""Models as they are, under their own names."""

import copy
import threading
from functools import partial

import pytest
import torch
from flax import nnx

import impl_torch
from examples import check_stock_flax, check_stock_torch, check_tutorial
from tests.check.zoo import HEADS, WIDTH, Gpt, HeadList, Packed, Reader, ScalarNorm, ValuesFirst
from tests.support import TINY
from triptych import InputError, check_module

GPT = {
    "final_norm": True,
    "norm_first": True,
    "scale_embeddings": False,
    "activation": "gelu",
    "tgt_pad_id": None,
}


def mistakes(result):
    assert result.unexplained is None
    return {cause.id for cause in result.causes if cause.kind == "mistake"}


def test_stock_pytorch_is_correct_and_is_left_as_it_was():
    model = check_stock_torch.Translator()
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    result = check_module(model)
    assert (result.ok, result.settings) == (True, {"final_norm": True})
    assert result.verdict == "Your model is a correct Transformer, with final_norm=True"
    assert result.causes[0].size > 0.01
    assert result.pairing["decoder.layers.1.cross_attention.key.weight"] == (
        "core.decoder.layers.1.multihead_attn.in_proj_weight (part 2 of 3)"
    )
    counts = result.to_dict()["parameters"]
    assert counts["theirs"] == counts["ours"]
    assert counts["theirs"]["total"] == sum(p.numel() for p in model.parameters())
    assert model.training
    assert torch.equal(generator, torch.get_rng_state())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_tutorial_has_five_differences():
    model, ids = check_tutorial.Tutorial(), torch.ones(1, 3, dtype=torch.long)
    check_tutorial.call(model, ids, ids)  # leaves tensors with a graph on its modules
    result = check_module(model, check_tutorial.call, num_heads=4)
    assert result.settings == {"norm_first": True, "final_norm": True, "layer_norm_eps": 1e-6}
    assert mistakes(result) == {"layer-norm-variance"}
    assert "by n-1 and adds epsilon outside the root" in " ".join(str(result).split())


@pytest.mark.slow
def test_flax_defaults_fail_a_model_that_was_meant_to_have_others():
    model = check_stock_flax.Encoder(nnx.Rngs(0))
    before = model.words.embedding[...]
    result = check_module(model, activation="gelu")
    assert not result.ok
    assert result.settings == {"layer_norm_eps": 1e-6, "activation": "gelu_tanh"}
    assert mistakes(result) == set()
    assert "pass activation='gelu_tanh' if" in " ".join(cause.fix for cause in result.causes)
    assert model.words.embedding[...] is before


@pytest.mark.parametrize(
    "options",
    [
        {"bias": False},
        {"attention": HeadList, "tied": False},
        {"attention": partial(Packed, per_head=True)},
        {"attention": ValuesFirst},
    ],
)
def test_any_way_to_store_the_projections_is_correct(options):
    result = check_module(Gpt(**options))
    assert (result.ok, result.settings, result.config.num_heads) == (True, GPT, HEADS)
    assert result.config.num_decoder_layers == 2
    assert result.config.tie_embeddings == ("decoder" if options.get("tied", True) else "none")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"attention": partial(HeadList, WIDTH**0.5)}, "attention-scale"),
        ({"attention": partial(Packed, dropout=0.1)}, "nondeterministic"),
        ({"repeat": True}, "shared-layers"),
    ],
)
def test_a_mistake_in_a_model_is_named(options, cause):
    result = check_module(Gpt(**options), **GPT)
    assert (result.ok, mistakes(result)) == (False, {cause})


@pytest.mark.parametrize(
    "norm", [partial(torch.nn.LayerNorm, WIDTH, elementwise_affine=False), ScalarNorm]
)
def test_a_norm_may_learn_nothing_or_two_numbers(norm):
    result = check_module(Reader(norm))
    assert (result.ok, result.causes) == (True, ())


def test_a_model_that_is_as_it_was_declared_has_no_causes():
    result = check_module(Gpt(), **GPT)
    assert (result.ok, result.causes) == (True, ())


def test_a_masked_language_model_is_told_to_return_its_states():
    result = check_module(Reader(head=True))
    assert result.causes[0].fix.startswith("none if it is meant to read both ways")
    assert "have `call` return the states" in " ".join(result.notes)


def test_a_model_that_mixes_rows_is_offered_a_transposing_call():
    result = check_module(Reader(batch_first=False), lambda m, src, _: m(src), src_pad_id=None)
    assert mistakes(result) == {"batch-mixing"}
    assert "model(src.T).swapaxes(0, 1)" in result.causes[0].fix


def test_attention_over_rows_with_positions_along_columns_is_not_taken_for_length_first():
    assert mistakes(check_module(Reader(batch_first=False), src_pad_id=None)) == {"batch-mixing"}


def test_the_config_is_recovered_from_the_model():
    config = TINY.replace(
        positions="learned",
        position_offset=2,
        embedding_norm=True,
        type_vocab_size=2,
        tie_embeddings="decoder",
        src_pad_id=1,
        tgt_pad_id=2,
    )
    result = check_module(impl_torch.Transformer(config))
    assert (result.ok, result.config) == (True, config)
    sizes = {field: cause.size for cause in result.causes for field in cause.settings}
    assert sizes["src_pad_id"] > 0.01
    assert sizes["tgt_pad_id"] is not None
    assert all(ours == theirs for ours, theirs in result.pairing.items())


def test_an_override_is_obeyed_even_if_it_is_wrong():
    config = TINY.replace(num_encoder_layers=1, num_decoder_layers=0)
    query, key = (f"encoder.layers.0.self_attention.{role}.weight" for role in ("query", "key"))
    result = check_module(impl_torch.Transformer(config), pairing={query: key, key: query})
    assert result.pairing[query] == key
    assert mistakes(result) == {"swapped-weights"}


def with_lock(model):
    model.lock = threading.Lock()
    return model


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (object(), {}, "torch.nn.Module"),
        (torch.nn.Embedding(9, 4), {}, "its tables and layers"),
        (Reader(container=list), {}, r"plain Python container \(layers.*nn.ModuleList"),
        (Reader(head=True), {"num_decoder_layers": 0}, "return the states before that layer"),
        (Gpt().to("meta"), {}, "meta device"),
        (with_lock(Gpt()), {}, "copy.deepcopy failed"),
        (Gpt(), {"pairing": ["a"]}, "pairing must be a dict"),
        (Gpt(), {"num_heads": 5}, "does not divide"),
        (Gpt(), {"d_ff": 7}, "its tensors show 96"),
        (Gpt(), {"activaton": "gelu"}, "did you mean 'activation'"),
        (Gpt(), {"call": lambda model, src, tgt: 1 / 0}, "ZeroDivisionError"),
        (Gpt(), {"pairing": {"decoder.norm.weight": "lst.weight"}}, "mean 'last.weight'"),
    ],
)
def test_what_cannot_be_checked_is_refused(model, options, words):
    with pytest.raises(InputError, match=words):
        check_module(model, **options)


def test_a_layer_that_never_runs_is_a_mistake():
    class AllButLast(torch.nn.ModuleList):
        def __iter__(self):
            return iter(list(super().__iter__())[:-1])

    model = check_stock_torch.Translator()
    model.core.decoder.layers = AllButLast(model.core.decoder.layers)
    result = check_module(model)
    assert not result.ok and mistakes(result) == {"unused-weight"}
    assert "the layer core.decoder.layers.1" in result.causes[-1].summary
