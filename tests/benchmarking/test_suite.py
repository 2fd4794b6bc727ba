"""The scripts in benchmarks/: their peers and their command line."""

import gzip
import importlib
import pickle

import pytest

from benchmarks import WORKLOADS, document, suite
from benchmarks.peers.forward import PEERS
from benchmarks.sentences import MODEL_WRITTEN, read_sentences
from tests.benchmarking.support import entry, output_of, race, results
from tests.support import TINY
from triptych.benchmarking import load_results
from triptych.benchmarking.contest import choose, parse_only
from triptych.benchmarking.forward import forward_workload
from triptych.benchmarking.models import Stored
from triptych.loading.sources import resolve
from triptych.running.batches import random_batch
from triptych_specs.errors import InputError

PAPER = TINY.replace(tgt_vocab_size=37, tie_embeddings="all", output_bias=False)
SMALL_ENCODER = TINY.replace(num_decoder_layers=0)
EAGER_PEERS = [peer for peer in PEERS if peer.name != "nn-compiled"]
TIMES = race(
    entry("torch-tuned", 1),
    entry("flax-tuned", 2),
    entry("numpy-tuned", 4),
    entry("torch-bfloat16", 0.1),
    entry("nn-fused", 5),
    entry("nn-compiled", 3),
    entry("transformers", 6),
    useful_flops=75 * 10**9,
)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("decoders", [0, 3])
@pytest.mark.parametrize("peer", EAGER_PEERS, ids=lambda peer: peer.name)
def test_a_peer_holds_our_weights_and_computes_our_model(peer, decoders, tmp_path):
    model = Stored.of(resolve(PAPER.replace(num_decoder_layers=decoders)), tmp_path)
    workload = forward_workload("", "", model, random_batch(model.config, 3, 7, 5))
    assert workload.error(output_of(peer.build, workload.task)) < 1e-5


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_workload_has_contestants_that_can_be_sent_to_a_process(name):
    contestants = importlib.import_module(f"benchmarks.{name}").CONTESTANTS
    names = [one.name for one in pickle.loads(pickle.dumps(contestants))]
    assert len(set(names)) == len(names)
    assert choose(contestants, parse_only(WORKLOADS[name], contestants))


def test_our_sentences_are_32_pairs_of_unequal_length():
    for rows in MODEL_WRITTEN.word_ids():
        lengths = list(map(len, rows))
        assert len(rows) == 32
        assert 0.35 < 1 - sum(lengths) / (32 * max(lengths)) < 0.5
        assert min(map(min, rows)) > 0


def test_sentences_can_come_from_a_folder(tmp_path):
    with pytest.raises(InputError, match="holds no file"):
        read_sentences(tmp_path)
    (tmp_path / "val.en.gz").write_bytes(gzip.compress(b"A cat.\n" * 40))
    (tmp_path / "val.de.gz").write_bytes(gzip.compress(b"Eine Katze.\n" * 31))
    with pytest.raises(InputError, match="has 31 lines"):
        read_sentences(tmp_path)
    (tmp_path / "val.de.gz").write_bytes(gzip.compress(b"Eine Katze.\n" * 32))
    sentences = read_sentences(tmp_path)
    assert (sentences.english, sentences.german) == (["A cat."] * 32, ["Eine Katze."] * 32)


def run_suite(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        suite.main(arguments=list(map(str, arguments)))
    return exit_info.value.code


def test_a_workload_that_cannot_start_is_shown_as_failed_and_the_rest_go_on(tmp_path, monkeypatch):
    def refuse(*_):
        raise InputError("the hub cannot be reached")

    monkeypatch.setattr("benchmarks.greedy_single.run", refuse)
    monkeypatch.setattr("benchmarks.lineups.resolve", lambda _: resolve(SMALL_ENCODER))
    options = "--only", "numpy-tuned", "--threads", 1, "--quick", "--out", tmp_path
    assert run_suite("greedy_single", "encoder_short", *options) == 0
    failed, timed = load_results(tmp_path).workloads
    assert [(x.status, x.detail) for x in failed.entries] == [
        ("failed", "the hub cannot be reached")
    ]
    assert [x.name for x in timed.timed()] == ["numpy-tuned"]


@pytest.mark.parametrize("arguments", [["encoder_shot"], ["beam_search", "--only", "nn"]])
def test_an_unknown_workload_or_contestant_is_refused(arguments, capsys):
    assert run_suite(*arguments) == 2
    assert repr(arguments[-1]) in capsys.readouterr().err


def test_the_docs_figures_are_replaced_and_its_prose_is_kept():
    page = document.PAGE.read_text("utf-8")
    once = document.with_figures(page, results(race(title="First run")))
    twice = document.with_figures(once, results(TIMES))
    assert "First run" in once
    assert "First run" not in twice
    assert twice.startswith(page[:500])
    assert twice.endswith(page[-500:])
