"""`diff` chooses hard inputs for a language model, and compares what a port can be held to."""

import numpy as np
import pytest
import torch

import triptych
from tests.diff.small_llama import IDS, llama
from triptych import InputError, diff

CONFIG = triptych.TransformerConfig(
    **{"tgt_vocab_size": 31, "d_model": 8, "num_heads": 2, "d_ff": 12, "max_len": 64},
    **{"num_encoder_layers": 0, "num_decoder_layers": 1, "positions": "rotary", "window": 6},
    tgt_pad_id=None,
)


def model(**changes):
    return triptych.load(CONFIG.replace(**changes), "numpy", optimize=False).model


RIGHT, NO_WINDOW = model(), model(window=None)


def outcomes(port, **options):
    result = diff(RIGHT, port, frameworks="numpy", **options)
    assert result.ok == all(trial.outcome != "failed" for trial in result.trials)
    return "".join(trial.outcome[0] for trial in result.trials)


def recomputing(model):
    def step(ids, seen):
        seen = ids if seen is None else np.hstack([seen, ids])
        return model(tgt=seen)[:, -ids.shape[1] :], seen

    return step


# Held, failed or not tried: short, long, batched, padded on the right and on the left, and cached.
PORTS = {
    "no mask": (lambda ids: RIGHT(tgt=ids), "hhhnnn"),
    "no window": (lambda ids: NO_WINDOW(tgt=ids), "hfhnnn"),
    "rows mixed up": (lambda ids: RIGHT(tgt=ids[::-1]), "hhfnnn"),
    "a short table": (lambda ids: RIGHT(tgt=ids) + np.zeros((20, 1))[: ids.shape[1]], "hfhnnn"),
    "one sequence": (lambda ids: RIGHT(tgt=ids[None])[0], "hhnnnn"),
    "the last position": (lambda ids: RIGHT(tgt=ids)[:, -1], "hhhnnn"),
    "True at tokens": (lambda ids, mask: RIGHT(tgt=ids, tgt_padding=~mask), "hhhhhn"),
    "True at padding": (lambda ids, mask=None: RIGHT(tgt=ids, tgt_padding=mask), "hhhhhn"),
    "a mask ignored": (lambda ids, attention_mask=None: RIGHT(tgt=ids), "hhhhfn"),
    "a mask inverted": (
        lambda ids, attention_mask=None: RIGHT(
            tgt=ids, tgt_padding=None if attention_mask is None else attention_mask == 1
        ),
        "hhhffn",
    ),
}


@pytest.mark.parametrize("port", PORTS)
def test_the_verdict_says_which_inputs_held_failed_and_were_not_tried(port):
    assert outcomes(PORTS[port][0]) == PORTS[port][1]


def test_a_port_may_count_its_positions_from_each_rows_first_real_token():
    learned = model(positions="learned")

    def port(ids, attention_mask):
        positions = (attention_mask.cumsum(1) - 1).clip(0)
        return learned(tgt=ids, tgt_padding=attention_mask == 0, tgt_positions=positions)

    result = diff(learned, port)
    assert result.ok and result.trials[4].detail == "positions skip the padding"


def test_a_step_function_has_its_cache_checked_past_the_window():
    assert outcomes(PORTS["True at tokens"][0], step=recomputing(RIGHT)) == "hhhhhh"
    result = diff(RIGHT, PORTS["no mask"][0], step=recomputing(NO_WINDOW))
    assert result.verdict.startswith("The models do not agree when cached")
    assert result.cache.first_position == 6


@pytest.mark.parametrize("by_position", [True, False])
def test_a_step_gets_the_real_tokens_of_a_padded_batch(by_position):
    ids, mask = np.arange(1, 25).reshape(2, 12), np.arange(12) >= np.array([[3], [2]])

    def forward(ids, attention_mask):
        return RIGHT(tgt=ids, tgt_padding=~attention_mask)

    inputs, kwargs = ((ids, mask), {}) if by_position else ((ids,), {"attention_mask": mask})
    for cached, ok in ((RIGHT, True), (NO_WINDOW, False)):
        result = diff(forward, forward, *inputs, kwargs=kwargs, step=recomputing(cached))
        assert (result.ok, result.trials[-1].inputs) == (ok, "1 × 10 ids")


def test_a_window_that_is_too_long_to_cross_is_said_to_be_untried():
    wide = model(window=5000, max_len=8000)
    result = diff(wide, lambda ids: wide(tgt=ids))
    assert result.ok and "not tried longer: past 5,000 tokens" in repr(result)


def attending(fill, gain=1):
    table = torch.randn(20, 8, generator=torch.Generator().manual_seed(0))

    def attend(ids, attention_mask=None):
        x, seen = table[ids], torch.ones(6, 6).tril().bool() & (ids != 0)[:, None]
        return (gain * x @ x.mT).masked_fill(~seen, fill).softmax(-1).nan_to_num() @ x

    return attend


def test_padding_is_left_out_if_it_is_named_or_an_input_masks_it():
    ids = np.array([[3, 4, 5, 6, 7, 8], [0, 0, 9, 10, 11, 12]])
    sides = attending(-torch.inf), attending(-1e9)
    assert "padding=ID" in repr(diff(*sides, ids))
    assert diff(*sides, ids, padding=0).ok and diff(*sides, ids, padding=ids == 0).ok
    assert "agree outside the padding" in diff(*sides, ids, ids.clip(0, 1)).verdict
    assert diff(*sides, ids, padding=0, gradients=True).ok
    assert not diff(*sides, ids, ids.clip(0, 1), padding=False).ok
    assert not diff(sides[0], attending(-1e9, gain=0.9), ids, padding=0).ok
    with pytest.raises(InputError, match="padding must be"):
        diff(*sides, ids, padding=ids >= 0)


TABLE = np.random.default_rng(0).standard_normal((20, 8), np.float32)
TOKENS = np.arange(1, 17).reshape(4, 4)
ENDS = np.arange(4) >= np.array([[0], [1], [2], [2]])


@pytest.mark.parametrize(
    ("name", "ids", "mask", "left_out"),
    [
        ("loss_mask", TOKENS, ENDS, None),
        ("causal_mask", TOKENS, np.tri(4, dtype=bool), None),
        ("mask", TOKENS * ~ENDS, ENDS, ENDS),  # whose first row is all padding
        ("mask", TOKENS * ~ENDS, ~ENDS, ENDS),
        ("src_key_padding_mask", TOKENS, ENDS, ENDS),
    ],
)
def test_a_mask_leaves_out_nothing_but_padding(name, ids, mask, left_out):
    def agrees_if_wrong_at(where):
        sides = lambda ids, **_: TABLE[ids], lambda ids, **_: TABLE[ids] + where[..., None]
        return diff(*sides, ids, kwargs={name: mask}).ok

    for where in (mask, ~mask):
        assert agrees_if_wrong_at(where) == np.array_equal(where, left_out)


def test_a_pad_id_is_sought_in_the_target_of_an_encoder_decoder():
    src, tgt = TOKENS * ~ENDS[::-1], TOKENS * ENDS
    for wrong, ok in ((tgt == 0, True), (src == 0, False)):
        sides = lambda src, tgt: TABLE[tgt], lambda src, tgt, x=wrong: TABLE[tgt] + x[..., None]
        assert diff(*sides, src, tgt, padding=0).ok == ok


def test_the_last_position_alone_is_compared_with_the_last_position():
    full = llama()
    for last in (np.s_[:, -1], np.s_[:, -1:]):
        result = diff(full, lambda ids, last=last: full(ids)[last], IDS)
        assert result.ok and "at the last position" in result.verdict
    assert not diff(full, lambda ids: full(ids)[:, 0], IDS).ok


@pytest.mark.parametrize("name", ["diff.html", "diff.md"])
def test_a_report_holds_the_answer_as_text_and_replaces_only_its_own(tmp_path, name):
    result, path = diff(RIGHT, PORTS["no window"][0]), tmp_path / name
    for _ in range(2):
        triptych.report_diff(result, path, title="<script>")
    text = path.read_text(encoding="utf-8")
    assert all(x in text for x in ("do not agree when long", "batched", np.__version__))
    assert "<script>" not in text and ("<svg" in text or "==*" in text or "*==" in text)
    path.write_text(mine := text + "My notes.", encoding="utf-8")
    with pytest.raises(InputError, match="would be lost"):
        triptych.report_diff(result, path)
    assert path.read_text(encoding="utf-8") == mine


def test_the_error_leaves_the_band_of_rounding_at_the_depth_of_the_slip():
    depth = diff(llama(), llama(gain=1.1), IDS).depth
    outside = [point.error > point.rounding for point in depth]
    assert outside == sorted(outside) and 0 < sum(outside) < len(outside) / 3


def test_yarn_is_tried_without_crossing_its_original_context():
    yarn = {"rotary_scaling": "yarn", "rotary_factor": 4.0, "max_len": 8192}
    original, shorter = (model(**yarn, rotary_original_len=n) for n in (2048, 32))
    assert "longer" not in str(diff(original, original, frameworks="numpy"))
    assert not diff(original, shorter, frameworks="numpy").ok
