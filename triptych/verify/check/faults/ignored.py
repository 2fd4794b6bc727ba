"""A config field that a port does not read. It serves parts with no faults of their own."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import combinations as subsets

from triptych.verify.check.faults.fault import RARE, Fault, Settings
from triptych.verify.check.sites import STACKS
from triptych.verify.check.spelling import keywords
from triptych_specs.config import TransformerConfig
from triptych_specs.errors import InputError
from triptych_specs.shapes import weight_shapes


def usual(fields: Iterable[str]) -> Settings:
    return {field: TransformerConfig.model_fields[field].default for field in fields}


@lru_cache(maxsize=4)
def ignorable(config: TransformerConfig) -> list[tuple[str, ...]]:
    """One or two fields that no other fault covers, and that need no other weights if left out."""
    from triptych.verify.check.faults import FAULTS, defaults

    own, shapes, named = defaults(config), weight_shapes(config), {x.field for x in FAULTS}

    def can_ignore(*fields: str) -> bool:
        try:
            other = config.replace(**usual(fields))
        except InputError:
            return False
        is_covered = any(own.get(key, x) != x for key, x in defaults(other).items())
        return not is_covered and weight_shapes(other).items() <= shapes.items()

    unusual = [
        f for f, x in usual(dict(config)).items() if x != getattr(config, f) and f not in named
    ]
    unusual = [f for f in unusual if not f.endswith(("pad_id", "max_len", "dropout", "_layers"))]
    alone = [field for field in unusual if can_ignore(field)]
    pairs = [x for x in subsets(unusual, 2) if x[0] in alone or x[1] in alone]
    return [*zip(alone), *(pair for pair in pairs if can_ignore(*pair))]


IGNORED = Fault(
    sites=lambda config: [STACKS[config.stacks[-1]]],  # which stands for the whole model
    apply=lambda *_: None,  # the reference is built from the other config
    cause="ignored-setting",
    does=lambda _, fields: f"computes as with {keywords(usual(fields))}",
    fix="do what docs/config.md says of that field",
    candidates=ignorable,
    cost=RARE,
)
