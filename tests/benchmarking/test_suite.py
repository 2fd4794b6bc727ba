"""The scripts in benchmarks/: their peers and their command line."""

import gzip
import pickle

import pytest

from benchmarks import document, suite
from benchmarks.ledger import Ledger, pooled
from benchmarks.peers.forward import MARIAN, NN_FUSED
from benchmarks.sentences import MODEL_WRITTEN, read_sentences
from benchmarks.workloads import BENCHMARKS, PUBLISHED, Benchmark, Options
from tests.benchmarking.support import MACHINE, entry, output_of, race, results, steady
from tests.support import TINY
from triptych.benchmarking import load_results, tables
from triptych.benchmarking.contest import Workload, choose, parse_only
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
    workload = forward_workload("", model, random_batch(model.config, 3, 7, 5))
    assert not peer.unsupported(model.config)
    assert workload.error(output_of(peer.build, workload.task)) < 1e-5


@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_workload_has_contestants_that_can_be_sent_to_a_process(name):
    contestants = BENCHMARKS[name].contestants
    names = [one.name for one in pickle.loads(pickle.dumps(contestants))]
    assert len(set(names)) == len(names)
    assert len(choose(contestants, parse_only(PUBLISHED.get(name), contestants))) > 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize("name", ["delta_rule", "latent_decoding"])
def test_transformers_computes_this_years_parts_as_we_do(name, tmp_path):
    (workload,) = BENCHMARKS[name].prepare(Options(tmp_path, quick=True))
    for one in choose(BENCHMARKS[name].contestants, ["torch", "peer"]):
        assert workload.error(output_of(one.build, workload.task)) < 1e-5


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


def test_publishing_merges_several_runs_and_an_interruption_loses_nothing(tmp_path, monkeypatch):
    started, on_disk = [], []

    def start(_, workload, __):
        if (name := workload.race.name) == "training" and started.count(name) == 2:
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
    monkeypatch.setattr(suite.Arena, "race", start)
    for name in ("small_model", "training"):
        made_up = Benchmark([NN_FUSED], lambda _: [Workload(race(), None, float)])
        monkeypatch.setitem(BENCHMARKS, name, made_up)
    monkeypatch.setattr(
        suite, "start_results", lambda _, x: results().model_copy(update={"command": x}, deep=True)
    )
    with pytest.raises(KeyboardInterrupt):
        run_suite("small_model", "training", "--publish", "--runs", 3)

    assert started == ["small_model", "training"] * 2 + ["small_model"]
    assert on_disk == [1, 3, 2]
    saved = load_results(tmp_path)
    assert [race.name for race in saved.workloads] == ["beam_search", "small_model", "training"]
    assert saved.command == "earlier; python -m benchmarks small_model training --publish --runs 3"
    assert [load_results(x).command for x in (tmp_path / "earlier").iterdir()] == ["earlier"]
    assert page.read_text("utf-8").count("2.00× (1.00 to 3.00)") == 1


@pytest.mark.parametrize("later", [None, 40e9])
def test_a_merged_race_keeps_the_limit_and_the_versions_of_its_own_run(later, tmp_path):
    def run(name, read_rate, python):
        made = results(race(entry("x", 1), name=name, useful_flops=10**9, weights_read=10**9))
        facts = {"read_bytes_per_second": read_rate, "versions": {"python": python}}
        made.machine = MACHINE.model_copy(update=facts)
        return made

    stored = run("a", 10e9, "3.11")
    for new in (run("b", later, "3.12"), run("c", 20e9, "3.13")):
        Ledger(tmp_path, new, stored).add(new.workloads[0])
        stored = load_results(tmp_path)
    first, second, third, _ = tables.sections(stored)
    shares = [section.rows[0]["of limit"] for section in (first, second, third)]
    assert shares == ["40%", "10%" if later else "", "20%"]
    assert "From a run on 2026-01-02: python 3.11." in first.notes


def test_a_new_race_replaces_its_namesake_unless_it_could_not_start(tmp_path):
    ledger = Ledger(tmp_path, results(), results(*(race(entry("x", 1), name=x) for x in "abc")))
    ledger.add(race(entry("x", 2), name="b"))
    ledger.add(race(entry("x", status="failed"), name="c"))
    times = {race.name: race.entries[0].seconds for race in ledger.everything().workloads}
    assert times == {"a": [1], "b": [2], "c": [1]}


def test_a_contestant_that_was_wrong_in_any_run_has_no_time():
    runs = [entry("x", 1), entry("x", status="failed"), entry("x", status="wrong")]
    (together,) = pooled([race(run) for run in runs]).entries
    assert (together.status, together.seconds) == ("wrong", [])


def test_results_from_another_machine_are_not_merged(tmp_path):
    other = results()
    other.machine = other.machine.model_copy(update={"threads": 8})
    with pytest.raises(InputError, match="threads 8, and this run has 2"):
        Ledger(tmp_path, results(), other)


@pytest.mark.slow
def test_a_workload_that_cannot_start_is_shown_as_failed_and_the_rest_go_on(tmp_path, monkeypatch):
    def refuse(*_):
        raise InputError("the hub cannot be reached")

    lineup = BENCHMARKS["greedy_single"].contestants
    monkeypatch.setitem(BENCHMARKS, "greedy_single", Benchmark(lineup, refuse))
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
@pytest.mark.parametrize(
    "peer", BENCHMARKS["llama_batch"].contestants[3:], ids=lambda peer: peer.name
)
def test_a_peer_continues_a_prompt_as_we_do(peer, llama_workload, scratch):
    pytest.importorskip(peer.imports[-1])
    assert not peer.unsupported(llama_workload.config)
    rows = output_of(peer.build, llama_workload.task, scratch=scratch)
    # int8 may leave our path at any token, but a wrong conversion would never be on it.
    assert llama_workload.equal_tokens(rows) >= (0.25 if "int8" in peer.name else 1)


@pytest.fixture(scope="module")
def llama_workload(scratch):
    return next(BENCHMARKS["llama_batch"].prepare(Options(scratch, quick=True)))


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("converted")


def test_the_docs_figures_are_replaced_and_its_prose_is_kept():
    page = document.PAGE.read_text("utf-8")
    costs = {"peak_bytes": 4 * 10**8, "first_result_seconds": 3}
    ours = [steady("torch-tuned", 2, label="PyTorch, tuned", **costs)]
    ours += [steady("flax-tuned", 1, label="Flax, tuned", **costs), steady("peer", 3)]
    once = document.with_figures(page, results(race(*ours, title="First")))
    twice = document.with_figures(once, results(race()))
    assert "| First | Flax | 2.00× (1.94 to 2.06) | 1.00 s | 400/400 | 3.0/3.0 |" in once
    assert "| First | peer | 1.50× (1.46 to 1.55) | 3.00× (2.91 to 3.09) |" in once
    assert "| First |" not in twice
    assert twice.startswith(page[:500])
    assert twice.endswith(page[-500:])
