"""The memory that each kind of work needs, for `require_memory`.

All are closed forms, with no loop over the layers, so that a billion of them is refused at once.
`benchmarks/memory_estimates.py` holds them against measured peaks.
"""

import math
import sys

from triptych.models.costs.activations import saved_activations, working_bytes
from triptych.models.costs.formulas import BYTES_PER_NUMBER
from triptych.models.costs.state import state_bytes, states_of
from triptych.models.costs.training import largest_units
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import count_parameters
from triptych_specs.layers import layer_groups
from triptych_specs.shapes import walk_shapes

FRAMEWORKS = 750_000_000  # PyTorch and JAX themselves, at work
_PROCESS = 350_000_000  # one of them
_IMPORT = 200_000_000  # one of them, before it has run anything
_KERNELS = 25_000_000  # what a first pass compiles or loads
LAYER_OBJECTS = 200_000  # a layer's Python objects, whatever its size


def bytes_to_hold(config: TransformerConfig, dtype: str, copies: int = 1) -> int:
    """A built model, and further copies of its weights."""
    layers = config.num_encoder_layers + config.num_decoder_layers
    weights = count_parameters(config).total * BYTES_PER_NUMBER[dtype]
    return copies * weights + layers * LAYER_OBJECTS


def bytes_to_load(config: TransformerConfig, dtype: str, impl: str, copies: int) -> int:
    """Reading and tuning copy a table and a layer at a time."""
    passing = sum(largest_units(config)) * BYTES_PER_NUMBER[dtype]
    return bytes_to_hold(config, dtype, copies) + passing + _IMPORT * (impl not in sys.modules)


def bytes_to_decode(
    config: TransformerConfig, rows: int, beams: int, src_len: int, tgt_len: int, dtype: str
) -> int:
    """Beside the model: the cache once it holds `tgt_len` tokens, and one step's logits."""
    held = state_bytes(states_of(config), rows, src_len, tgt_len, dtype)
    cache = held["source"] + beams * (held.total() - held["source"])
    return cache + 2 * rows * beams * config.vocab_size("decoder") * BYTES_PER_NUMBER[dtype]


def bytes_to_read(
    config: TransformerConfig, rows: int, src_len: int, tgt_len: int, dtype: str
) -> int:
    """The temporaries of a tuned model that reads a source and a prompt, without their logits."""
    body = config.model_copy(update={"task_head": "states"})
    return working_bytes(body, rows, src_len, tgt_len, dtype, fused=True) + _KERNELS


def bytes_to_compare(
    config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int, dtype: str
) -> int:
    """An upper estimate of the peak of comparing a model whole."""
    # The shared weights, and the reference's in float64 or a model's and its tuned copy.
    weights = bytes_to_hold(config, dtype, copies=3)
    return weights + _two_traces(config, batch_size, src_len, tgt_len, dtype) + FRAMEWORKS


def bytes_to_check(config: TransformerConfig) -> int:
    """The probes' weights, the port's copy and the reference's two in float64, on a small batch."""
    return bytes_to_hold(config, "float32", copies=8) + _two_traces(config, 7, 8, 8, "float32")


def bytes_to_train(
    config: TransformerConfig, rows: int, src_len: int, tgt_len: int, dtype: str
) -> int:
    """Weights, gradients and two moments; a snapshot of three of those; and one batch."""
    saved = saved_activations(config, rows, src_len, tgt_len, dtype).total
    return bytes_to_hold(config, dtype, copies=7) + saved


def bytes_to_train_and_save(
    config: TransformerConfig, rows: int, src_len: int, tgt_len: int, dtype: str
) -> int:
    """A run also keeps one snapshot until it has the next, and starts a framework."""
    earlier = bytes_to_hold(config, dtype, copies=3)
    return bytes_to_train(config, rows, src_len, tgt_len, dtype) + earlier + _PROCESS


def bytes_to_compare_training(
    config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int
) -> int:
    """For `--gradients` and `--steps`, which may both work in float64."""
    saved = saved_activations(config, batch_size, src_len, tgt_len, "float64").total
    # Ours, a model's, gradients, moments and their temporaries.
    return bytes_to_hold(config, "float64", copies=10) + 2 * saved + FRAMEWORKS


def bytes_to_bench(
    config: TransformerConfig, rows: int, src_len: int, tgt_len: int, processes: int
) -> int:
    """All the contestants stay in memory, but only one computes at a time."""
    contestants = processes * (bytes_to_hold(config, "float32") + _PROCESS)
    reference = bytes_to_hold(config, "float64")
    return max(reference, contestants) + _temporaries(config, rows, src_len, tgt_len)


def largest_step(config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int) -> int:
    """How many numbers the largest result of a forward pass holds."""
    steps = walk_shapes(config, batch_size, src_len, tgt_len)
    return max(math.prod(step.output) for step in steps)


def _two_traces(
    config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int, dtype: str
) -> int:
    """The reference's, in float64, and one in `dtype`."""
    groups = (g for stack in config.stacks for g in layer_groups(config, stack, by_weights=True))
    repeats = {f"{group.layer.stack}.layers.{group.first}": group.count for group in groups}
    traced = sum(
        math.prod(step.output) * repeats.get(".".join(step.name.split(".")[:3]), 1)
        for step in walk_shapes(config, batch_size, src_len, tgt_len)
    )
    temporaries = _temporaries(config, batch_size, src_len, tgt_len)
    return traced * (8 + BYTES_PER_NUMBER[dtype]) + temporaries


def _temporaries(config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int) -> int:
    """A softmax or an error of the largest step, in float64."""
    return 4 * 8 * largest_step(config, batch_size, src_len, tgt_len)
