"""What a fault is, and the helpers with which the topics declare theirs."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from triptych.verify.check.result import CauseId
from triptych.verify.check.sites import Scope, Site, scopes
from triptych_specs.config import TransformerConfig

Key = tuple["Fault", Site]
Variant = Mapping[Key, Any]  # the values that differ from the config's
Change = Variant  # values to try together
Settings = dict[str, Any]  # config fields

COMMON = 0.4  # of a mistake's cost, so that two common choices are likelier than one, three not
RARE = 2.0


class Words(NamedTuple):
    cause: CauseId
    does: str  # completes "the port ..."
    fix: str


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Fault:
    """One decision of the forward pass, which is taken apart at each of its sites."""

    sites: Callable[[TransformerConfig], list[Site]]
    default: Any  # a value, or a function of the config and the site
    cause: CauseId
    does: Mapping[Any, str | Words] | Callable[[TransformerConfig, Any], str]
    fix: str | Callable[[TransformerConfig], str]

    # For the search.
    candidates: Callable[[TransformerConfig], Iterable[Any]] | None = None  # else `does` has them
    more_scopes: Callable[[TransformerConfig], Iterable[Scope]] = lambda _: ()
    fitted: bool = False  # any positive number may be its value
    shows_late: bool = False  # a wrong value may show on long inputs only
    cost: float = 1.0  # of two explanations that fit, the cheaper is reported

    # The config field that it belongs to. Its values are tried unless `settings` proposes others,
    # from a value and the values at all sites. A proposal counts only if it has that very effect.
    field: str | None = None
    settings: Callable[[TransformerConfig, Any, Mapping[Site, Any]], Iterable[Settings]] | None = (
        None
    )
    # The values that a model may have by design, even where no config says the same.
    deliberate: Callable[[Any], bool] = lambda _: False
    # Whether a value merely follows from another difference, which has one of these causes.
    implied: Callable[[Variant, Site, Any], bool] = lambda *_: False
    implied_by: tuple[CauseId, ...] = ()

    def __repr__(self) -> str:
        return f"<{self.cause} fault>"

    def default_at(self, config: TransformerConfig, site: Site) -> Any:
        return self.default(config, site) if callable(self.default) else self.default

    def values(self, config: TransformerConfig) -> Iterable[Any]:
        if self.candidates is not None:
            return self.candidates(config)
        assert isinstance(self.does, Mapping)
        return self.does

    def words(self, config: TransformerConfig, value: Any) -> Words:
        does = self.does[value] if isinstance(self.does, Mapping) else self.does(config, value)
        if isinstance(does, Words):
            return does
        return Words(self.cause, does, self.fix if isinstance(self.fix, str) else self.fix(config))


def always(_: Any) -> bool:
    return True


def one_of(*values: Any) -> Callable[[Any], bool]:
    return lambda value: value in values


def at(sites: Iterable[Site], values: Mapping[Fault, Any]) -> dict[Key, Any]:
    return {(fault, site): value for site in sites for fault, value in values.items()}


def everywhere(config: TransformerConfig, values: Mapping[Fault, Any]) -> dict[Key, Any]:
    return {(fault, site): value for fault, value in values.items() for site in fault.sites(config)}


def in_each_scope(
    config: TransformerConfig, together: Iterable[Mapping[Fault, Any]]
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
