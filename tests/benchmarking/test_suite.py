"""The scripts in benchmarks/: their peers and their command line."""

import gzip
import importlib
import pickle
from functools import partial

import pytest

from benchmarks import WORKLOADS, document, lineups, suite
from benchmarks.ledger import Ledger
from benchmarks.peers.forward import MARIAN, NN_FUSED
from benchmarks.sentences import MODEL_WRITTEN, read_sentences
from tests.benchmarking.support import entry, output_of, race, results
from tests.support import TINY
from triptych.benchmarking import load_results
from triptych.benchmarking.contest import choose, parse_only
from triptych.benchmarking.forward import forward_workload
from triptych.benchmarking.models import Stored
from triptych.models.running.batches import random_batch
from triptych.models.sources import resolve
from triptych_specs.errors import InputError

PAPER = TINY.replace(tgt_vocab_size=37, tie_embeddings="all", output_bias=False)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("decoders", [0, 3])
@pytest.mark.parametrize("peer", [NN_FUSED, MARIAN], ids=lambda peer: peer.name)
def test_a_peer_holds_our_weights_and_computes_our_model(peer, decoders, tmp_path):
    model = Stored.of(resolve(PAPER.replace(num_decoder_layers=decoders)), tmp_path)
    workload = forward_workload("", "", model, random_batch(model.config, 3, 7, 5))
    assert not peer.unsupported(model.config)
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


def test_publishing_runs_three_times_and_merges_and_an_interruption_loses_nothing(
    tmp_path, monkeypatch
):
    started, on_disk = [], []

    def prepare(name, *_):
        started.append(f"prepare {name}")
        return partial(start, name)

    def start(name, _):
        if started.count("training") == 2 and name == "training":
            on_disk.extend(race.runs for race in load_results(tmp_path).workloads)
            raise KeyboardInterrupt
        started.append(name)
        return race(entry("torch-tuned", 1), entry("nn", started.count(name)), name=name)

    stored = results(*(race(entry("x", 1), name=x) for x in ("training", "beam_search")))
    stored.command = "earlier"
    stored.save(tmp_path)
    page = tmp_path / "page.md"
    page.write_bytes(document.PAGE.read_bytes())
    monkeypatch.setattr(document, "PAGE", page)
    monkeypatch.setattr(document, "RESULTS", tmp_path)
    monkeypatch.setattr(suite, "_prepare", prepare)
    monkeypatch.setattr(
        suite, "start_results", lambda _, __, x: results().model_copy(update={"command": x})
    )
    with pytest.raises(KeyboardInterrupt):
        run_suite("small_model", "training", "--publish")

    first = ["prepare small_model", "small_model", "prepare training", "training"]
    assert started == [*first, "small_model", "training", "small_model"]
    assert on_disk == [1, 3, 2]
    saved = load_results(tmp_path)
    assert [race.name for race in saved.workloads] == ["beam_search", "small_model", "training"]
    assert saved.command == "earlier; python -m benchmarks small_model training --publish"
    assert [load_results(x).command for x in (tmp_path / "earlier").iterdir()] == ["earlier"]
    assert page.read_text("utf-8").count("2.00× (1.00 to 3.00)") == 1


def test_results_from_another_machine_are_not_merged(tmp_path):
    other = results()
    other.machine = other.machine.model_copy(update={"threads": 8})
    with pytest.raises(InputError, match="threads 8, and this run has 2"):
        Ledger(tmp_path, results(), other)


def test_a_workload_that_cannot_start_is_shown_as_failed_and_the_rest_go_on(tmp_path, monkeypatch):
    def refuse(*_):
        raise InputError("the hub cannot be reached")

    monkeypatch.setattr("benchmarks.greedy_single.prepare", refuse)
    options = "--only", "numpy-tuned", "--threads", 1, "--quick", "--runs", 2, "--out", tmp_path
    assert run_suite("greedy_single", "small_model", *options) == 0
    failed, timed = load_results(tmp_path).workloads
    assert [(x.status, x.detail) for x in failed.entries] == [
        ("failed", "the hub cannot be reached")
    ]
    assert [(x.name, len(x.run_seconds)) for x in timed.timed()] == [("numpy-tuned", 2)]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["encoder_shot"], "'encoder_shot'"),
        (["beam_search", "--only", "nn"], "'nn'"),
        (["--runs", 0], "runs"),
        (["--publish", "--quick"], "--publish takes no --quick"),
    ],
)
def test_bad_options_are_refused(arguments, words, capsys):
    assert run_suite(*arguments) == 2
    assert words in capsys.readouterr().err


@pytest.mark.pretrained
@pytest.mark.parametrize("peer", lineups.CONTINUING[3:], ids=lambda peer: peer.name)
def test_a_peer_continues_a_prompt_as_we_do(peer, llama_workload, scratch):
    pytest.importorskip(peer.imports[-1])
    assert not peer.unsupported(llama_workload.config)
    rows = output_of(peer.build, llama_workload.task, scratch=scratch)
    # int8 may leave our path at any token, but a wrong conversion would never be on it.
    assert llama_workload.equal_tokens(rows) >= (0.25 if "int8" in peer.name else 1)


@pytest.fixture(scope="module")
def llama_workload():
    return lineups.llama_workload("", suite.Options(quick=True), 3)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("converted")


def test_the_docs_figures_are_replaced_and_its_prose_is_kept():
    page = document.PAGE.read_text("utf-8")
    once = document.with_figures(page, results(race(title="First run")))
    twice = document.with_figures(once, results(race()))
    assert "First run" in once
    assert "First run" not in twice
    assert twice.startswith(page[:500])
    assert twice.endswith(page[-500:])
