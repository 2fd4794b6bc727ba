"""The three implementations against each other, and against the closed forms."""

import ast
import re
import subprocess
import sys
from typing import Literal, get_args, get_origin

import jax
import numpy as np
import pytest

import impl_numpy
import impl_torch
from tests.configs import COVERING, GENERATED, VARIANTS, for_each_implementation
from tests.support import ROOT, TINY
from triptych import TransformerConfig, init_weights
from triptych.models.running.backends import get_backend
from triptych.models.running.batches import random_batch
from triptych.verify.agreement import TOLERANCES, relative_error, step_error
from triptych_specs.counts import count_parameters
from triptych_specs.options import options_of
from triptych_specs.shapes import walk_shapes, weight_shapes


def assert_trace_agrees(backend, config, sizes, dtype, compiled=False):
    batch = random_batch(config, *sizes)
    exact = impl_numpy.Transformer.from_weights(config, init_weights(config, dtype="float64"))
    reference = exact.trace(**batch.arguments)
    with backend.running(dtype):
        model = backend.build(config, init_weights(config, dtype=dtype))
        arguments = backend.arrays(batch.arguments)
        if compiled:  # one compilation instead of one for each operation
            trace = jax.jit(lambda model, arguments: model.trace(**arguments))(model, arguments)
        else:
            trace = model.trace(**arguments)
            assert list(trace) == list(reference)
    for step, expected in reference.items():
        actual = backend.numpy(trace[step])
        assert actual.dtype == dtype, step
        error = step_error(step, actual, expected, batch.src_padding, batch.tgt_padding)
        assert error <= TOLERANCES[dtype].at(step), step

    walk = walk_shapes(config, *sizes)
    walked = tuple(s.name for s in walk if re.fullmatch(r"\w+\.layers\.\d", s.name))
    expected = [step for step in reference if ".layers." not in step or step.startswith(walked)]
    assert [(s.name, s.output) for s in walk] == [(s, trace[s].shape) for s in expected]


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_traced_value_agrees_in_float32(backend, variant):
    assert_trace_agrees(backend, VARIANTS[variant], (3, 7, 5), "float32")


@for_each_implementation()
def test_every_traced_value_agrees_for_any_config(impl, config, sizes):
    for dtype in ("float64",) if impl == "flax" else TOLERANCES:
        assert_trace_agrees(get_backend(impl), config, sizes, dtype, compiled=impl == "flax")


@for_each_implementation()
def test_four_independent_counts_agree_for_any_config(impl, config, sizes):
    formula = count_parameters(config)
    assert get_backend(impl).module().count_parameters(config) == formula
    sizes = [x.size for name, x in init_weights(config).items() if "selection_bias" not in name]
    assert formula.total == sum(sizes)


def test_the_description_names_every_weight_of_the_model():
    for config, _ in COVERING:
        with impl_torch.primitives.unallocated():
            model = impl_torch.Transformer(config)
        built = dict(model.named_parameters()) | dict(model.named_buffers())
        assert built.keys() == weight_shapes(config).keys(), "see triptych_specs/parts"


def test_each_layers_own_config_is_a_valid_one():
    yarn = {"rotary_scaling": "yarn", "rotary_fast_turns": 1.0, "window_rotary_base": 7.0}
    for config in [TINY.replace(positions="rotary", window=2, **yarn), *dict(GENERATED)]:
        for layer in map(config.of_layer, range(2)):
            assert layer.replace() == layer


def test_the_generated_configs_leave_out_no_field_and_no_choice():
    every = set()
    for name, field in TransformerConfig.model_fields.items():
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        every |= {f"{name}={choice}" for choice in choices if choice != field.default} or {name}
    assert {option for config, _ in COVERING for option in options_of(config)} == every


def test_the_walk_shows_each_steps_own_weights():
    config = VARIANTS["bart-like"]
    weights = init_weights(config)
    linear_steps = [step for step in walk_shapes(config, 3, 7, 5) if "weight" in step.weights]
    assert len(linear_steps) == 22
    for step in linear_steps[:-1]:  # the last is tied
        module = step.name if f"{step.name}.weight" in weights else f"{step.name}.output"
        assert step.weights == {key: weights[f"{module}.{key}"].shape for key in ("weight", "bias")}
        assert step.input[-1] == step.weights["weight"][0]


@pytest.mark.parametrize("variant", ["paper", "bart-like"])
def test_weights_come_back_bit_for_bit_and_share_no_memory(backend, variant):
    config = VARIANTS[variant]
    original, given_away = init_weights(config), init_weights(config)
    model = backend.build(config, given_away)
    for array in [*given_away.values(), *model.to_weights().values()]:
        array[...] = 0
    returned = model.to_weights()
    assert list(returned) == list(original)
    for name, weight in original.items():
        assert returned[name].tobytes() == weight.tobytes()
        assert returned[name].flags.c_contiguous


def test_random_weights_depend_on_the_seed_and_have_no_constant_tensor():
    first, again, other = (init_weights(TINY, seed) for seed in (1, 1, 2))
    for name, weight in first.items():
        assert np.array_equal(weight, again[name])
        assert not np.array_equal(weight, other[name])
        assert weight.std() > 0.01


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_never_agrees(bad):
    fine, broken = np.array([1.0, 2.0]), np.array([1.0, bad])
    assert relative_error(fine + 0.5, fine) == 0.25
    assert relative_error(broken, fine) == relative_error(fine, broken) == np.inf
    assert relative_error(broken, broken) == np.inf


def definitions(path):
    """A file's public functions, classes and methods, in order."""
    names = []
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            names.append(node.name)
            members = node.body if isinstance(node, ast.ClassDef) else []
            methods = [member.name for member in members if isinstance(member, ast.FunctionDef)]
            methods = [name.replace("__call__", "forward") for name in methods]
            if path.stem == "cache":  # Flax's arrays grow between its compiled calls
                methods = [name for name in methods if name != "prepare"]
            names += [f"{node.name}.{name}" for name in methods if not name.startswith("_")]
    return names


@pytest.mark.parametrize(
    "file",
    ["masks", "attention", "embeddings", "layers", "model", "params", "cache"]
    + [f"modern/{path.stem}" for path in sorted((ROOT / "impl_numpy/modern").glob("[a-z]*.py"))],
)
def test_the_three_define_the_same_names_in_the_same_order(file):
    torch, flax, numpy = (
        definitions(ROOT / f"impl_{impl}" / f"{file}.py") for impl in ("torch", "flax", "numpy")
    )
    assert torch == flax == numpy != []


def test_the_three_export_the_same_names(backend):
    assert backend.module().__all__ == impl_numpy.__all__


_WITH_AXES_ENFORCED = """
import jax, jaxtyping, numpy as np
# beartype cannot wrap model.py's `Self`.
files = "masks", "attention", "embeddings", "layers", "modern"
modules = [f"impl_{impl}.{file}" for impl in ("torch", "flax", "numpy") for file in files]
jaxtyping.install_import_hook(modules, "beartype.beartype")
import torch
def state():
    return jax.config.x64_enabled, torch.get_num_threads(), torch.initial_seed()
before = state()
import impl_flax, impl_numpy, impl_torch
from triptych import TransformerConfig, init_weights, load_config
assert state() == before
config = load_config("tiny", positions="learned", type_vocab_size=2, tie_embeddings="decoder")
weights, src, tgt = init_weights(config), np.ones((3, 7), int), np.ones((3, 5), int)
impl_torch.Transformer.from_weights(config, weights)(torch.tensor(src), torch.tensor(tgt))
jax.eval_shape(impl_flax.Transformer.from_weights(config, weights), src, tgt)
impl_numpy.Transformer.from_weights(config, weights)(src, tgt)
from tests.configs import COVERING
for config, _ in COVERING[:6]:
    weights, ids = init_weights(config), {"tgt": tgt} | ({"src": src} if config.has_encoder else {})
    impl_torch.Transformer.from_weights(config, weights)(**jax.tree.map(torch.tensor, ids))
    jax.eval_shape(impl_flax.Transformer.from_weights(config, weights), **ids)
    impl_numpy.Transformer.from_weights(config, weights)(**ids)
try:
    impl_numpy.attention.masked_softmax(np.ones((3, 4, 5, 7)), np.ones((3, 1, 1, 5), bool))
except jaxtyping.TypeCheckError:
    print("enforced")
"""


@pytest.mark.slow
def test_the_named_axes_are_true_and_importing_changes_no_global_state():
    run = subprocess.run(
        [sys.executable, "-c", _WITH_AXES_ENFORCED], capture_output=True, text=True, cwd=ROOT
    )
    assert run.stdout == "enforced\n", run.stderr
