"""What a fault is, and the helpers with which the topics declare theirs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from triptych.verify.check.faults.place import Place
from triptych.verify.check.result import CauseId
from triptych.verify.check.sites import Scope, Site, config_at, scopes
from triptych.verify.check.spelling import Settings
from triptych_specs.config import TransformerConfig

if TYPE_CHECKING:
    from triptych.verify.check.altered import Altered

Value = Any  # each fault has a type of its own: a name, a number or a switch
Key = tuple["Fault", Site]
Variant = Mapping[Key, Value]  # the values that differ from the config's
Change = Variant  # values to try together
Proposals = Callable[[TransformerConfig, Value, Mapping[Site, Value]], Iterable[Settings]]

COMMON = 0.4  # of a mistake's cost, so that two common choices are likelier than one, three not
RARE = 2.0


class Words(NamedTuple):
    cause: CauseId
    does: str  # completes "the port ..."
    fix: str


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fault:
    """One way in which a port can differ from the reference, at each of some sites."""

    sites: Callable[[TransformerConfig], Iterable[Site]]
    default: Value = None  # the reference's value, or a function of the layer's config and the site
    apply: Callable[[Place, Value], None]  # replaces a part of the reference, for another value
    cause: CauseId
    does: Mapping[Value, str | Words] | Callable[[TransformerConfig, Value], str]
    fix: str | Callable[[TransformerConfig], str]

    # For the search. Without `candidates`, `does` has the values to try.
    candidates: Callable[[TransformerConfig], Iterable[Value]] | None = None
    more_scopes: Callable[[TransformerConfig], Iterable[Scope]] = lambda _: ()
    fitted: bool = False  # any positive number may be its value
    shows_late: bool = False  # a wrong value may show on long inputs only
    cost: float = 1.0  # of two explanations that fit, the cheaper is reported
    is_switch: bool = False  # it has a say in which parts are idle
    is_read_when_idle: Callable[[Site], bool] = lambda _: False
    is_read: Callable[["Altered", Site], bool] = lambda *_: True  # given the other faults' values

    # The config field that it belongs to. Its values are tried unless `settings` proposes others,
    # from a value and the values at all sites. A proposal counts only if it has that very effect.
    field: str | None = None
    settings: Proposals | None = None
    # The values that a model may have by design, even where no config says the same.
    deliberate: Callable[[Value], bool] = lambda _: False
    # Whether a value merely follows from another difference, which has one of these causes.
    implied: Callable[[Variant, Site, Value], bool] = lambda *_: False
    implied_by: tuple[CauseId, ...] = ()

    def __repr__(self) -> str:
        return f"<{self.cause} fault>"

    def default_at(self, config: TransformerConfig, site: Site) -> Value:
        return (
            self.default(config_at(config, site), site) if callable(self.default) else self.default
        )

    def values(self, config: TransformerConfig) -> Iterable[Value]:
        if self.candidates is not None:
            return self.candidates(config)
        assert isinstance(self.does, Mapping)
        return self.does

    def words(self, config: TransformerConfig, value: Value) -> Words:
        does = self.does[value] if isinstance(self.does, Mapping) else self.does(config, value)
        if isinstance(does, Words):
            return does
        return Words(self.cause, does, self.fix if isinstance(self.fix, str) else self.fix(config))


def always(_: object) -> bool:
    return True


def one_of(*values: Value) -> Callable[[Value], bool]:
    return lambda value: value in values


def at(sites: Iterable[Site], values: Mapping[Fault, Value]) -> dict[Key, Value]:
    return {(fault, site): value for site in sites for fault, value in values.items()}


def everywhere(config: TransformerConfig, values: Mapping[Fault, Value]) -> dict[Key, Value]:
    return {(fault, site): value for fault, value in values.items() for site in fault.sites(config)}


def in_each_scope(
    config: TransformerConfig, together: Iterable[Mapping[Fault, Value]]
) -> Iterator[Change]:
    """Each set of values, in each likely set of the sites that its faults have in common."""
    places: dict[tuple[Fault, ...], list[Scope]] = {}
    for values in together:
        first, *others = faults = tuple(values)
        if faults not in places:
            shared = set(first.sites(config)).intersection(*(k.sites(config) for k in others))
            sites = [site for site in first.sites(config) if site in shared]
            more = (tuple(s for s in scope if s in shared) for scope in first.more_scopes(config))
            places[faults] = [*scopes(sites), *more]
        yield from (at(scope, values) for scope in places[faults])
