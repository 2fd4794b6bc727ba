"""The first step at which a port that returns its intermediates parts from the reference."""

import numpy as np

import impl_numpy
from triptych.verify.agreement import TOLERANCES, step_error
from triptych.verify.check.comparison import Comparison
from triptych.verify.check.port import Trace, check_shape
from triptych.verify.check.probes import Probe, full_size
from triptych_specs.errors import InputError, did_you_mean

Divergence = tuple[str, float] | tuple[None, None]


def first_divergence(probe: Probe, trace: Trace) -> Divergence:
    """The step's name and its error. The output is judged elsewhere."""
    if len(trace) == 1:
        return None, None
    weights = {name: weight.astype(np.float64) for name, weight in probe.weights.items()}
    model = impl_numpy.Transformer.from_weights(probe.config, full_size(probe.config, weights))
    reference = model.trace(probe.ids.get("encoder"), probe.ids.get("decoder"))
    for name, value in trace.items():
        if name not in reference:
            raise InputError(f"{name!r} is not a trace name{did_you_mean(name, reference)}")
        check_shape(f"the port's {name}", value.shape, reference[name].shape)
    src, tgt = (probe.padding(s) if s in probe.ids else None for s in ("encoder", "decoder"))
    for name in (name for name in reference if name in trace and name != "output"):
        error = step_error(name, trace[name], reference[name], src, tgt)
        if error > max(TOLERANCES["float32"].intermediate, probe.tolerance):
            return name, error
    return None, None


def magnified_divergence(comparison: Comparison) -> Divergence:
    """For a fault that ordinary weights do not show."""
    for probe in comparison.whole({}):
        if not comparison.confirms({}, probe) and probe is not comparison.probes.leading:
            return first_divergence(probe, comparison.port(probe))
    return None, None
