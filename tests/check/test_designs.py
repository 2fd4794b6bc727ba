"""Models as their owners write and run them: a design is no mistake, and a bad shape is one."""

import pytest
import torch
from torch import nn

import impl_torch
from benchmarks.faulty_llamas import LLAMA
from tests.check.zoo import CONTEXT, HEADS, VOCAB, WIDTH
from tests.configs import COVERING
from triptych import InputError, check_module


class Plain(nn.Module):
    """A one-layer decoder, each of whose steps a subclass can replace."""

    def __init__(self, linear=nn.Linear):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.a, self.b, self.c, self.mix = (linear(WIDTH, WIDTH) for _ in range(4))
        self.mlp = nn.Sequential(linear(WIDTH, 40), nn.ReLU(), linear(40, WIDTH))
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.top = linear(WIDTH, VOCAB)

    def positions(self, ids):
        return self.places(torch.arange(ids.shape[1]))

    def hidden(self, ids):
        return torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool).triu(1)

    def heads(self, linear, x):
        return linear(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)

    def feed(self, x):
        return self.mlp(x)

    def end(self, x):
        return self.top(x)

    def forward(self, ids):
        x = self.words(ids) * WIDTH**0.5 + self.positions(ids)
        q, k, v = (self.heads(linear, x) for linear in (self.a, self.b, self.c))
        scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(self.hidden(ids), -torch.inf)
        x = self.first(x + self.mix((scores.softmax(-1) @ v).transpose(1, 2).flatten(2)))
        return self.end(self.second(x + self.feed(x)))


def altered(**methods):
    return type("Altered", (Plain,), methods)()


def by_length(ids):
    lengths = (ids != 0).sum(1, keepdim=True)
    return (torch.arange(ids.shape[1]) >= lengths)[:, None, None]


def with_lambda():
    model = Plain()
    model.feed = lambda x: model.mlp(x)
    return model


def findings(result):
    assert result.unexplained is None
    return [(c.id, c.kind) for c in result.causes if c.settings != {"tgt_pad_id": None}]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (with_lambda(), None),
        (Plain(lambda _, width: nn.LazyLinear(width)), None),
        (altered(end=lambda m, x: m.top(x.to(torch.bfloat16))).bfloat16(), None),
        (altered(forward=torch.inference_mode()(Plain.forward)), None),
        (altered(end=lambda m, x: m.top(x).flatten(0, 1)), None),
        (altered(end=lambda m, x: m.top(x).log_softmax(-1)), "softmax-output"),
        (altered(end=lambda m, x: m.top(x) / WIDTH**0.5), "logit-scale"),
        (altered(hidden=lambda m, ids: Plain.hidden(m, ids) & m.training), "future-mask"),
        (altered(positions=lambda m, ids: m.places.weight), "fixed-length"),
        (
            altered(hidden=lambda m, ids: Plain.hidden(m, ids) | by_length(ids)),
            "padding-mask",
        ),
    ],
)
def test_a_deliberate_design_is_reported_and_passes(model, cause):
    result = check_module(model)
    assert (result.ok, findings(result)) == (True, [(cause, "choice")] if cause else [])


def test_one_projection_for_all_heads_is_a_mistake():
    model = altered(heads=lambda _, f, x: f(x.unflatten(-1, (HEADS, -1))).transpose(1, 2))
    model.a, model.b, model.c = (nn.Linear(WIDTH // HEADS, WIDTH // HEADS) for _ in range(3))
    result = check_module(model)
    assert (result.ok, findings(result)) == (False, [("head-split", "mistake")])
    assert "all heads share one projection" in result.causes[-1].summary


def test_positions_that_are_built_and_never_added_are_a_mistake():
    result = check_module(altered(positions=lambda *_: 0))
    assert (result.ok, findings(result)) == (False, [("positions", "mistake")])


def test_a_hard_coded_length_is_named_with_the_length_that_failed():
    result = check_module(altered(positions=lambda m, ids: m.places(torch.arange(5))))
    assert findings(result) == [("fixed-length", "mistake")]
    assert "only at length 5" in result.causes[-1].summary
    assert "of 7 tokens were tried" in result.causes[-1].summary


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (altered(end=lambda m, x: m.top(x[:, -1:])), "only one position came back"),
        (altered(feed=lambda m, x: nn.Linear(WIDTH, WIDTH)(x)), "create every layer in __init__"),
        (altered(feed=lambda m, x: x), "do not form layers of attention and then feed-forward"),
    ],
)
def test_a_refusal_names_what_it_met(model, words):
    with pytest.raises(InputError, match=words):
        check_module(model)


def length_first(model, ids, mask=None):
    return Plain.forward(model, ids.T).transpose(0, 1)


def sees_all(_, ids):
    return torch.zeros(ids.shape[1], ids.shape[1], dtype=torch.bool)


def test_a_model_that_takes_the_length_first_is_told_its_own_mistake():
    result = check_module(altered(forward=lambda m, ids: length_first(m, ids), hidden=sees_all))
    assert findings(result) == [("future-mask", "mistake")]
    assert "(len, batch)" in result.notes[0]


def test_a_model_that_takes_the_length_first_is_asked_for_its_mask():
    with pytest.raises(InputError, match=r"unless it is given mask.*\(len, batch\)"):
        check_module(altered(forward=length_first, hidden=sees_all))


def test_log_probabilities_do_not_add_to_the_error_of_a_mistake():
    result = check_module(altered(hidden=sees_all, end=lambda m, x: m.top(x).log_softmax(-1)))
    (mistake,) = (cause for cause in result.causes if cause.kind == "mistake")
    assert result.error == pytest.approx(float(mistake.evidence.split()[-1]), rel=0.05)


def test_like_allows_other_sizes_and_no_other_choice():
    small = LLAMA.replace(num_decoder_layers=1, d_ff=20)
    assert check_module(impl_torch.Transformer(small), lambda m, _, t: m(tgt=t), like=LLAMA).ok
    other = {"positions": "rotary", "gated_feed_forward": False, "attention_bias": True}
    model = impl_torch.Transformer(small.replace(**other, attention_output_bias=False))
    result = check_module(model, lambda m, _, tgt: m(tgt=tgt), like=LLAMA)
    assert not result.ok
    assert {
        k: v for c in result.causes if "if that is meant" in c.fix for k, v in c.settings.items()
    } == other


def test_the_verdict_comes_first_and_the_pairing_on_request():
    result = check_module(Plain())
    assert str(result).startswith("Your model is a correct Transformer")
    assert "mlp.0.weight" in str(result.details)
    assert "mlp.0.weight" not in str(result)


class Norm(nn.LayerNorm):
    """Its epsilon is in its code, where no attribute gives it away."""

    def forward(self, x):
        return nn.functional.layer_norm(x, (WIDTH,), self.weight, self.bias, 1.0)


def with_norms(first, second):
    model = Plain()
    model.first, model.second = first, second
    return model


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (with_norms(nn.LayerNorm(WIDTH, 1e5), nn.LayerNorm(WIDTH, 1e5)), "layer-norm-eps"),
        (with_norms(nn.LayerNorm(WIDTH, WIDTH), nn.LayerNorm(WIDTH)), "layer-norm-eps"),
        (with_norms(Norm(WIDTH), Norm(WIDTH)), "layer-norm-eps"),
        (altered(end=lambda m, x: m.top(x) * 1e6), "logit-scale"),
        (
            altered(heads=lambda m, f, x: Plain.heads(m, f, x) / 1000 ** (f is m.a)),
            "attention-scale",
        ),
    ],
)
@pytest.mark.slow
def test_a_grossly_wrong_constant_is_a_mistake(model, cause):
    result = check_module(model)
    assert (result.ok, findings(result)) == (False, [(cause, "mistake")])


@pytest.mark.parametrize(("logit", "ok"), [(-torch.inf, True), (torch.inf, False)])
def test_a_token_may_be_banned_but_not_made_certain(logit, ok):
    result = check_module(altered(end=lambda m, x: m.top(x).index_fill(2, torch.tensor(3), logit)))
    assert result.ok == ok
    assert ok == ("Logits that are always -inf were not compared: 3." in result.notes)


class ByLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(VOCAB, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.encoder = nn.TransformerEncoderLayer(WIDTH, HEADS, 40, batch_first=True)
        self.decoder = nn.TransformerDecoderLayer(WIDTH, HEADS, 40, batch_first=True)

    def forward(self, src, tgt):
        x, y = (self.words(ids) + self.places.weight[: ids.shape[1]] for ids in (src, tgt))
        padding = by_length(src)[:, 0, 0] * -1e6
        memory = self.encoder(x, src_key_padding_mask=padding)
        return self.decoder(y, memory, Plain.hidden(self, tgt), memory_key_padding_mask=padding)


def test_an_encoder_decoder_may_mask_by_length():
    result = check_module(ByLength())
    assert result.ok and ("padding-mask", "choice") in findings(result)


def test_segment_ids_are_filled_in_and_a_crash_says_how_the_model_was_called():
    def segmented(model, ids, segment_ids):
        return Plain.forward(model, ids + segment_ids)

    def tagged(model, ids, tags):
        return Plain.forward(model, ids + torch.zeros(3, dtype=torch.long)[tags[:, :1]])

    assert check_module(altered(forward=segmented)).ok
    with pytest.raises(InputError, match=r"IndexError.*model\(src, tgt\).*call=lambda"):
        check_module(altered(forward=tagged))


def test_norms_on_the_results_alone_are_a_choice_if_a_final_norm_follows():
    config = LLAMA.replace(
        norm_first=False, norm_after_sublayer=True, qk_norm=True, qk_norm_across_heads=True
    )
    result = check_module(impl_torch.Transformer(config), lambda m, _, tgt: m(tgt=tgt))
    assert result.ok and result.settings["norm_after_sublayer"]
    assert result.settings["qk_norm_across_heads"]


UNPAIRED = {
    "attention_gate": False,
    "attention_sinks": False,
    "d_latent": None,
    "mixer_pattern": "a",
    "d_shared_expert": None,
    "shared_expert_gate": False,
    "task_head": "none",
}


@pytest.mark.parametrize(
    "part",
    [{"attention_sinks": True}, {"mixer_pattern": "d"}, {"num_experts": 4, "d_shared_expert": 8}],
)
def test_a_part_that_cannot_be_paired_is_refused(part):
    with pytest.raises(InputError, match="a part that cannot be paired"):
        check_module(impl_torch.Transformer(LLAMA.replace(**part)), lambda m, _, tgt: m(tgt=tgt))


@pytest.mark.slow
@pytest.mark.parametrize("config", [config for config, _ in COVERING])
def test_any_combination_of_parts_is_recognised(config):
    config = config.replace(**UNPAIRED, **{"rotary_scaling": "none"} if config.d_latent else {})
    # A source without a padding mask is a mistake, unless it is said to be meant.
    unpadded = {"src_pad_id": None} if config.src_pad_id is None else {}
    result = check_module(
        impl_torch.Transformer(config),
        lambda m, src, tgt: m(src if config.has_encoder else None, tgt),
        **unpadded,
    )
    assert result.ok, result
    parts = ("positions", "norm", "qk_norm", "window", "sandwich_norm", "num_experts")
    parts += ("logit_cap",) * config.has_decoder
    assert [getattr(result.config, x) for x in parts] == [getattr(config, x) for x in parts]
