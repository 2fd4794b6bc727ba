"""What the training tests have in common."""

import json

import numpy as np
from safetensors.numpy import load_file

from tests.support import run_cli
from triptych.training.toy import toy_corpora

# As small as a run can be. Each new shape costs Flax a compilation, so tests keep to this one.
RECIPE = """
vocab_size = 300
batch_tokens = 180
steps = 12
learning_rate = 1e-3
warmup_steps = 3
weight_decay = 0.1
checkpoint_every = 4
num_beams = 1
dtype = "float64"

[model]
d_model = 8
num_heads = 2
d_ff = 12
num_encoder_layers = 1
num_decoder_layers = 1
max_len = 32
tie_embeddings = "all"
"""
LANGUAGE_RECIPE = (
    "context_length = 16\nclip_norm = 0.5\nmicro_batches = 2\n"
    + RECIPE.replace("num_encoder_layers = 1", "num_encoder_layers = 0")
    + 'norm = "rms"\npositions = "rotary"\ngated_feed_forward = true\n'
)


class Project:
    """A folder with a small corpus and a recipe."""

    def __init__(self, path):
        self.path = path
        training, validation = toy_corpora(50, 4)
        self.lines = {
            "src": training.sources,
            "tgt": training.targets,
            "val-src": validation.sources,
            "val-tgt": validation.targets,
        }
        for name, lines in self.lines.items():
            (path / name).write_text("\n".join(lines) + "\n", encoding="utf-8")
        (path / "recipe.toml").write_text(RECIPE)

    def arguments(self, *more, out="run"):
        files = [f"--{name}={self.path / name}" for name in self.lines]
        recipe = f"--recipe={self.path / 'recipe.toml'}"
        return ["train", *files, recipe, f"--out={self.path / out}", "--json", *map(str, more)]

    def train(self, *more, out="run"):
        return run_cli(*self.arguments(*more, out=out))


class LanguageProject(Project):
    """The same folder, for a decoder with modern parts that learns the targets as one text."""

    def __init__(self, path):
        super().__init__(path)
        self.text = "".join(f"{line}\n" for line in self.lines["tgt"])
        self.lines = {"corpus": self.lines["tgt"]}
        (path / "corpus").write_text(self.text, encoding="utf-8")
        (path / "recipe.toml").write_text(LANGUAGE_RECIPE)


def latest(run):
    return run / (run / "latest").read_text().strip()


def weights(run):
    return load_file(latest(run) / "model.safetensors")


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def losses(run):
    return [record["loss"] for record in metrics(run) if "loss" in record]


def assert_same_run(run, reference, tolerance=0.0):
    np.testing.assert_allclose(losses(run), losses(reference), rtol=0, atol=tolerance)
    assert latest(run).name == latest(reference).name
    actual, expected = weights(run), weights(reference)
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], 0, tolerance, err_msg=name)
