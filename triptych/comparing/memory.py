"""How much memory a comparison needs."""

import math

from triptych.sizing.activations import saved_activations
from triptych.sizing.costs import BYTES_PER_NUMBER
from triptych_specs.config import TransformerConfig
from triptych_specs.counts import count_parameters
from triptych_specs.shapes import walk_shapes

_FRAMEWORKS = 1_000_000_000  # PyTorch and JAX themselves
_LAYER_OBJECTS = 200_000  # a layer's Python objects, whatever its size
_TRAINING_COPIES = 10  # of the weights: ours, a model's, gradients, moments and their temporaries


def bytes_needed(
    config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int, dtype: str
) -> int:
    """An upper estimate of a comparison's peak."""
    width = BYTES_PER_NUMBER[dtype]
    traced = largest = 0
    for step in walk_shapes(config, batch_size, src_len, tgt_len):
        repeats = [config.num_layers(s) for s in config.stacks if f"{s}.layers." in step.name]
        traced += math.prod(step.output) * math.prod(repeats)
        largest = max(largest, math.prod(step.output))
    # The shared weights and one model's copy; for the reference, both of those are float64.
    weights = count_parameters(config).total * 2 * 8
    traces = traced * (8 + width)
    temporaries = 4 * largest * 8  # a softmax or an error, in float64
    layers = config.num_encoder_layers + config.num_decoder_layers
    return weights + traces + temporaries + _LAYER_OBJECTS * layers + _FRAMEWORKS


def bytes_to_train(config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int) -> int:
    """The same for `--gradients` and `--steps`, which may both work in float64."""
    saved = saved_activations(config, batch_size, src_len, tgt_len, "float64").total
    return _TRAINING_COPIES * 8 * count_parameters(config).total + 2 * saved + _FRAMEWORKS
