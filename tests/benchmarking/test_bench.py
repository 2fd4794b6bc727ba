"""`triptych bench`, and the workloads behind it."""

import numpy as np
import pytest

from tests.benchmarking.support import output_of
from tests.support import TINY, run_cli
from triptych.benchmarking import bench, load_results
from triptych.benchmarking.contest import choose, parse_only
from triptych.benchmarking.forward import build_forward, forward_workload, useful_flops
from triptych.benchmarking.generating import (
    Generation,
    build_generation,
    generation_workload,
    weights_read,
)
from triptych.benchmarking.models import Stored, ours
from triptych.benchmarking.profiling import profile
from triptych.benchmarking.random_tokens import RandomTokens
from triptych.models.running.batches import make_batch
from triptych.models.sources import resolve

BATCH = make_batch(TINY, {"encoder": [[3, 4, 5], [6]], "decoder": [[7, 8], [9]]})

PARTS = {"d_model": 12, "d_ff": 8, "tgt_vocab_size": 20, "num_decoder_layers": 2, "window": 3}
PARTS |= {"mixer_pattern": "da", "d_latent": 4, "d_shared_key": 2, "num_kv_heads": None}
PARTS |= {"num_experts": 3, "d_shared_expert": 4, "attention_sinks": True}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return Stored.of(resolve("tiny"), tmp_path_factory.mktemp("weights"))


def test_the_command_times_checks_and_saves(tmp_path):
    sizes = "--batch-size", 2, "--src-len", 6, "--tgt-len", 4, "--padded", "--set", "d_ff=16"
    options = "--only", "numpy", "--threads", 1, "--rounds", 1, "--out", tmp_path, "--json"
    run = run_cli("bench", "tiny", *sizes, *options)
    assert run.status == 0, run.err
    machine, (race,) = run.json["machine"], run.json["workloads"]
    assert (machine["threads"], machine["matmul_flops_per_second"]) == (1, {})
    assert machine["blas"] != "unknown"
    assert machine["read_bytes_per_second"] is None
    assert min(entry["ratio"] for entry in race["entries"]) == 1
    assert race["verdict"].startswith("It takes 4 rounds")
    assert race["title"] == "tiny, forward, batch 2 × length 6 + 4, padded"
    assert [entry["name"] for entry in race["entries"]] == ["numpy-written", "numpy-tuned"]
    for entry in race["entries"]:
        assert 0 < entry["error"] < 1e-5
        assert entry["throughput"] == (6 + 3 + 4 + 2) / entry["median_seconds"]
    assert load_results(tmp_path).to_dict() == run.json
    assert {path.name for path in tmp_path.iterdir()} == {"bench.json", "bench.md", "bench.svg"}
    assert (race["config"]["d_ff"], race["overrides"]) == (16, {"d_ff": 16})
    assert run.json["command"] == (
        "triptych bench tiny --batch-size 2 --src-len 6 --tgt-len 4 --padded --only numpy "
        "--threads 1 --rounds 1 --set d_ff=16"
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["tiny", "--only", "tourch"], ["'tourch'", "did you mean 'torch'"]),
        (["tiny", "--threads", 0], ["threads", "at least 1"]),
        (["tiny", "--threads", 100_000], ["threads is 100000", "cores"]),
        (["tiny", "--rounds", 0], ["rounds"]),
        (["tiny", "--time-limit", "nan"], ["time_limit"]),
        (["tiny", "--device", "tpu"], ["cpu or cuda"]),
        (["tiny", "--src-len", 65], ["max_len is 64"]),
        (["tiny", "--batch-size", 10**12], ["memory"]),
        (["tiny", "--num-beams", 2], ["new_tokens"]),
        (["tiny", "--new-tokens", 64], ["max_len 64"]),
        (["tiny", "--new-tokens", 2, "--tgt-len", 3], ["tgt_len"]),
        (["tiny", "--train", "--only=nn", "--set=norm=rms"], ["nn.Transformer", "norm=rms"]),
        (["encoder", "--new-tokens", 2], ["no decoder"]),
        (["tiny", "--sweep", "batch=1,x"], ["--sweep", "'batch=1,x'"]),
        (["tiny", "--sweep", "batch=0"], ["batch", "at least 1"]),
        (["tiny", "--sweep", "length=8,65"], ["max_len is 64"]),
        (["tiny", "--sweep", "width=24,25"], ["num_heads"]),
        (["tiny", "--sweep", "d_modle=8"], ["d_modle"]),
        (["tiny", "--inputs", "x.npz"], ["inputs is only for your own models"]),
        (["a.py:model", "b.py:forward", "--train"], ["train is only for a lone MODEL"]),
        (["a.py:model", "b.py:forward"], ["--inputs"]),
        (["tiny", "--compare", "nowhere"], ["nowhere"]),
        (["tiny", "--out", f"{__file__}/folder"], ["cannot make the folder"]),
    ],
)
def test_bad_input_is_refused_before_anything_runs(arguments, words):
    run = run_cli("bench", *arguments)
    run.assert_refused(*words)
    assert len(run.err.splitlines()) == 1


@pytest.mark.parametrize(
    ("only", "names"),
    [
        ("tuned", ["torch-tuned", "flax-tuned", "numpy-tuned"]),
        ("flax", ["flax-written", "flax-tuned"]),
        (["numpy-tuned, torch", "torch-tuned"], ["torch-written", "torch-tuned", "numpy-tuned"]),
    ],
)
def test_contestants_are_chosen_by_name_library_or_kind(only, names):
    everyone = ours(build_forward, "written", "tuned")
    assert [one.name for one in choose(everyone, parse_only(only, everyone))] == names


def test_useful_flops_leave_out_the_padding():
    config = TINY.replace(num_encoder_layers=1, num_decoder_layers=0)
    batch = make_batch(config, {"encoder": [[3, 4, 5], [6]]})
    linear_maps = 4 * (4 * 24 * 24 + 2 * 24 * 56)  # four real tokens
    attention = 2 * 24 * (3 * 3 + 1 * 1)
    assert useful_flops(config, batch) == 2 * (linear_maps + attention)


@pytest.mark.parametrize("impl", ["torch", "flax", "numpy"])
def test_a_forward_contestant_passes_the_check_and_one_with_other_weights_fails(
    impl, stored, tmp_path
):
    workload = forward_workload("", stored, BATCH)
    other = forward_workload("", Stored.of(resolve("tiny"), tmp_path, seed=1), BATCH)
    output = output_of(build_forward, workload.task, impl, "written")
    assert output.shape == (3, 41)
    assert workload.error(output) < workload.race.tolerance < other.error(output)


def test_bfloat16_is_really_rounded(stored):
    workload = forward_workload("", stored, BATCH)
    error = workload.error(output_of(build_forward, workload.task, "torch", "bfloat16"))
    assert 1e-4 < error < 1e-1


def test_generation_is_checked_token_for_token(stored):
    workload = generation_workload("", Generation(stored, [[3, 4, 5], [6]], 5, 2))
    rows = output_of(build_generation, workload.task, "numpy", "written")
    assert list(map(len, rows)) == [5, 5]
    assert workload.error(rows) == 0
    assert workload.error([rows[0], [*rows[1][:-1], rows[1][-1] + 1]]) == 0.5
    assert workload.equal_tokens([rows[0], [*rows[1][:-1], rows[1][-1] + 1]]) == 0.9
    assert workload.error([rows[0], rows[1][:-1]]) == float("inf")


def test_a_decoding_step_reads_the_decoders_matrices_once_and_a_small_model_is_cached(stored):
    base = Stored("", resolve("base").config)
    # The source's keys and values are cached, which leaves six of attention's eight matrices.
    per_step = 6 * (6 * 512 * 512 + 2 * 512 * 2048) + 512 * 37_000
    assert weights_read(Generation(base, [[3], [4]], 5, num_beams=2)) == 5 * per_step
    assert weights_read(Generation(stored, [[3]], 5)) is None


@pytest.mark.parametrize("work", [{}, {"new_tokens": 2}], ids=str)
def test_our_own_contestants_run_this_years_parts(work, tmp_path):
    job = RandomTokens(resolve("modern", PARTS), 2, tgt_len=5, **work)
    workload = job.workload(tmp_path)
    for one in choose(job.contestants(), ["numpy", "torch-tuned"]):
        assert workload.error(output_of(one.build, workload.task)) <= workload.race.tolerance


def test_a_sweep_times_each_size_of_a_model_whose_feed_forward_grows_with_it():
    sweep = {"width": [48, 12], "length": [np.int64(3)]}
    results = bench("tiny", sweep=sweep, only="numpy-tuned", rounds=1, threads=1)
    sizes = [(x.config["d_model"], x.config["d_ff"], x.amount) for x in results.workloads]
    assert sizes == [(12, 28, 8 * 6), (48, 112, 8 * 6)]
    assert [x.point for x in results.workloads] == [{"width": n, "length": 3} for n in (12, 48)]
    assert "--sweep width=48,12 --sweep length=3 " in results.command


@pytest.mark.slow
def test_training_is_timed_compiled_and_in_bfloat16_too():
    layers = {"num_encoder_layers": 0, "num_decoder_layers": 2}
    results = bench("tiny", train=True, bfloat16=True, rounds=1, threads=1, overrides=layers)
    entries = {entry.name: entry for entry in results.workloads[0].entries}
    assert {x.detail for x in entries.values()} == {""}
    assert entries["torch-compiled"].error < 1e-6 < entries["flax-bfloat16"].error < 1e-2
    assert entries["torch-tuned"].error < 1e-6 < entries["torch-bfloat16"].error < 1e-2


@pytest.mark.slow
def test_a_profile_and_the_limit_come_only_when_asked_for():
    plain, profiled = (
        bench("tiny", only="torch-tuned", rounds=1, profile=asked) for asked in (False, True)
    )
    for words in ("Profile of PyTorch", "Limit:", "Reading from memory"):
        assert (words in str(plain), words in str(profiled)) == (False, True)


@pytest.mark.slow
@pytest.mark.parametrize("has_compiler", [True, False])
def test_torch_compile_takes_part_or_says_that_it_has_no_compiler(has_compiler, monkeypatch):
    if not has_compiler:
        monkeypatch.setenv("CXX", "no-such-compiler")
    layers = {"num_encoder_layers": 1, "num_decoder_layers": 1}
    results = bench("tiny", only="compiled", rounds=1, overrides=layers)
    (entry,) = results.workloads[0].entries
    assert entry.status == ("ok" if has_compiler else "failed"), entry.detail
    assert ("C++ compiler" in entry.detail) != has_compiler
    assert results.ok


def test_a_profile_shares_a_call_among_the_projects_functions(stored):
    model = stored.load("numpy", "written").model
    shares = profile(lambda: model(**BATCH.arguments), count=1000)
    assert "layers.FeedForward.__call__" in shares
    assert sum(shares.values()) == pytest.approx(1)
    assert list(shares.values()) == sorted(shares.values(), reverse=True)
