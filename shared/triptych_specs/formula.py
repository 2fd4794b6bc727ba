"""Just enough algebra that a printed formula and its value come from the same object."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

Product = tuple[str, ...]


@dataclass(frozen=True)
class Formula:
    """A sum of products of symbols, each with a whole coefficient. `Formula()` is zero."""

    terms: Mapping[Product, int] = field(default_factory=dict)

    def __add__(self, other: "Formula") -> "Formula":
        sums = {product: self.terms.get(product, 0) + n for product, n in other.terms.items()}
        return Formula({**self.terms, **sums})

    def __mul__(self, other: "Formula | int") -> "Formula":
        factors = other.terms if isinstance(other, Formula) else {(): int(other)}
        terms: dict[Product, int] = {}
        for (left, a), (right, b) in itertools.product(self.terms.items(), factors.items()):
            product = tuple(sorted(left + right))
            terms[product] = terms.get(product, 0) + a * b
        return Formula({product: n for product, n in terms.items() if n})

    __rmul__ = __mul__

    def substitute(self, values: Mapping[str, int]) -> "Formula":
        """The formula in the symbols that `values` leaves open."""
        terms: Counter[Product] = Counter()
        for product, coefficient in self.terms.items():
            rest = tuple(name for name in product if name not in values)
            terms[rest] += coefficient * math.prod(values.get(name, 1) for name in product)
        return Formula(terms)

    def evaluate(self, values: Mapping[str, int]) -> int:
        return sum(
            coefficient * math.prod(values[name] for name in product)
            for product, coefficient in self.terms.items()
        )

    def __str__(self) -> str:
        return " + ".join(_term(*term) for term in self.terms.items()) or "0"


def symbol(name: str) -> Formula:
    return Formula({(name,): 1})


def _term(product: Product, coefficient: int) -> str:
    powers = [name + {1: "", 2: "²"}[power] for name, power in Counter(product).items()]
    return "·".join(powers if coefficient == 1 and powers else [f"{coefficient:,}", *powers])
