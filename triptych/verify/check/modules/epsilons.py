"""An epsilon so large that it silences a norm, and with it all that the check would look at."""

import re

from triptych.verify.agreement import relative_error
from triptych.verify.check.modules.calling import Caller
from triptych.verify.check.modules.discovery import Intent
from triptych.verify.check.modules.hints import EPSILON_NAMES, LARGEST_EPSILON, Hints
from triptych.verify.check.result import Cause
from triptych.verify.check.spelling import figure
from triptych.verify.user_models.contents import is_module
from triptych.verify.user_models.modules import Module
from triptych_specs.errors import first_few

USUAL_EPSILON = 1e-5


def mend_epsilons(caller: Caller, intent: Intent) -> Cause | None:
    """Mend such attributes in the copy, and return the mistake that they were."""
    hints = Hints(caller.model.model)
    meant = (dict(hints.config or ()) | intent.meant).get("layer_norm_eps")
    # Linen's modules are shared with the original, so they must not be written to.
    if caller.model.kind == "linen" or not (wrong := _wrong_epsilons(caller.model, meant)):
        return None
    others = (x for x in hints.numbers(EPSILON_NAMES) if 0 < x <= LARGEST_EPSILON)
    sane = meant or next(others, USUAL_EPSILON)
    before = caller.output(*caller.example())
    for attributes, name, _ in wrong.values():
        attributes[name] = sane
    caller.model.forget_compiled_calls()
    error = relative_error(before, caller.output(*caller.example()))
    if error == 0:  # the attribute is never read
        return None
    values = first_few(dict.fromkeys(repr(value) for *_, value in wrong.values()))
    return Cause(
        "layer-norm-eps",
        f"gives a norm an epsilon of {values}, in {first_few(wrong)}",
        f"on its own weights, its output is {figure(error)} from that of a copy with "
        f"{figure(sane)}. The rest of this check is of that copy",
        f"use {figure(sane)}",
        where=tuple(wrong),
    )


def _wrong_epsilons(
    model: Module, meant: object
) -> dict[str, tuple[dict[str, object], str, float]]:
    """By its path, each one's module's attributes, its name among them, and its value."""
    return {
        f"{item.path}.{name}".lstrip("."): (vars(item.value), name, value)
        for item in model.contents()
        if is_module(item.value)
        for name, value in vars(item.value).items()
        if re.fullmatch(EPSILON_NAMES, name) and isinstance(value, int | float)
        if value != meant and not 0 <= value <= LARGEST_EPSILON
    }
