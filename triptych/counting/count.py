"""`count`: a model's figures, from its config alone."""

from collections.abc import Mapping

from rich.console import RenderableType

from triptych.counting.figures import Figures
from triptych.counting.fitting import MOST_DEVICES, parse_bytes
from triptych.counting.reading import read_subject
from triptych.counting.tables import TABLES, render
from triptych.models.costs.training import Setup
from triptych.models.sources import ModelName
from triptych.system.display import Displayable
from triptych_specs.errors import InputError, require_at_least, require_at_most
from triptych_specs.scalars import with_python_numbers

DEFAULT_LENGTH = 128

# Table 3 of the paper. Its exact vocabulary and conventions are not published.
_PAPER_TOTALS = {"base": "65M", "big": "213M"}


class Count(Figures, Displayable):
    """The figures, which print as tables."""

    def __rich__(self) -> RenderableType:
        return render(self)


@with_python_numbers
def count(
    model: ModelName,
    *,
    batch_size: int = 1,
    src_len: int | None = None,
    tgt_len: int | None = None,
    expect: int | None = None,
    memory: int | str | None = None,
    mixed_precision: bool = False,
    fused_attention: bool = False,
    recompute: bool = False,
    devices: int = 1,
    only: str | None = None,
    overrides: Mapping[str, object] | None = None,
) -> Count:
    """Explain a model's parameters, shapes, FLOPs and memory. It needs only the config.

    The lengths default to 128, or to `max_len` if that is less. With `expect`, it also looks for
    the fewest conventions under which the total would be that number. With `memory`, in
    bytes or like "16GB", it finds the longest context and the largest batch that fit.
    The next four say how the model is trained (see docs/counts.md). With `only`, it prints as one
    table: parameters, shapes, flops or memory.
    """
    require_at_least(1, batch_size=batch_size, src_len=src_len, tgt_len=tgt_len, devices=devices)
    require_at_most(MOST_DEVICES, devices=devices)
    if only is not None and only not in TABLES:
        raise InputError(f"only must be one of {', '.join(TABLES)}, not {only!r}")
    setup = Setup(mixed_precision, fused_attention, recompute, devices)
    require_at_least(0, expect=expect)
    budget = None if memory is None else parse_bytes(memory)
    subject = read_subject(model, overrides or {})
    limit = subject.max_len
    for name, length in (("src_len", src_len), ("tgt_len", tgt_len)):
        if length and limit and length > limit:
            raise InputError(f"{name} is {length}, but max_len is {limit}")
    default = min(DEFAULT_LENGTH, limit or DEFAULT_LENGTH)
    if subject.name in _PAPER_TOTALS and not overrides:
        subject.notes.append(
            f"The paper gives {_PAPER_TOTALS[subject.name]} for this model. That differs from this "
            "exact count, and the paper does not say how it counted."
        )
    return Count(
        **vars(subject),
        batch_size=batch_size,
        src_len=src_len or default,
        tgt_len=tgt_len or default,
        setup=setup,
        budget=budget,
        expected=expect,
        only=only,
    )
