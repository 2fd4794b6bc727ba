"""How a fault replaces a part of the reference, on a copy that shares all the rest."""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar

from numpy import ndarray

from impl_numpy import Transformer
from impl_numpy.primitives import Module
from triptych.verify.check.sites import Site, config_at
from triptych_specs.config import TransformerConfig
from triptych_specs.tracing import replaced

if TYPE_CHECKING:
    from triptych.verify.check.altered import Altered
    from triptych.verify.check.faults.fault import Fault, Value

Part = Any  # whichever of the reference's modules stands at a path
Function = Callable[[ndarray], ndarray]


class Impossible(Exception):
    """The variant does not fit this probe, so it would have crashed the port too."""


class Copy:
    """A model whose parts are copied when they are first changed."""

    def __init__(self, model: Transformer) -> None:
        self.model = replaced(model)
        self._own: dict[str, Part] = {"": self.model}

    def own(self, path: str) -> Part:
        """The part at a path, to change at will."""
        if path not in self._own:
            parent, _, name = path.rpartition(".")
            holder = self.own(parent)
            part = holder[int(name)] if isinstance(holder, list) else getattr(holder, name, None)
            if not isinstance(part, Module | list):  # another fault has taken it away
                raise Impossible
            self.set(path, copy := list(part) if isinstance(part, list) else replaced(part))
            self._own[path] = copy
        return self._own[path]

    def set(self, path: str, value: object) -> None:
        parent, _, name = path.rpartition(".")
        if isinstance(holder := self.own(parent), list):
            holder[int(name)] = value
        else:
            setattr(holder, name, value)
        self._own.pop(path, None)


class Place:
    """One site of a copy. Paths are relative to the site."""

    def __init__(self, altered: "Altered", copy: Copy, site: Site) -> None:
        self.altered, self.copy, self.site = altered, copy, site

    @property
    def config(self) -> TransformerConfig:
        return config_at(self.altered.config, self.site)

    def at(self, site: str) -> "Place":
        return Place(self.altered, self.copy, Site(site))

    def get(self, fault: "Fault") -> "Value":
        return self.altered.get(fault, self.site)

    def own(self, path: str = "") -> Part:
        return self.copy.own(f"{self.site}.{path}".strip("."))

    def set(self, path: str, value: object) -> None:
        self.copy.set(f"{self.site}.{path}", value)

    def configure(self, path: str, **fields: object) -> None:
        """For a part that reads its config when it is called."""
        part = self.own(path)
        part.config = part.config.model_copy(update=fields)

    def after(self, name: str, function: Function) -> None:
        part = getattr(self.own(), name)
        self.set(name, lambda x: function(part(x)))

    def before(self, name: str, function: Function) -> None:
        part = getattr(self.own(), name)
        self.set(name, lambda x: part(function(x)))


class Override:
    """Methods that go ahead of a part's own. Several can share a part, and reach it by super()."""

    path: ClassVar[str] = ""  # of the part, from the fault's site
    place: Place

    @classmethod
    def apply(cls, place: Place, _: object = None) -> None:
        if not isinstance(part := place.own(cls.path), cls):
            bases: tuple[type, type] = cls, type(part)
            part.__class__, part.place = _joined(bases), place


@cache
def _joined(bases: tuple[type, type]) -> type:
    return type(bases[1].__name__, bases, {})
