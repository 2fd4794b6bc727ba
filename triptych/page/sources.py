"""The source that one model runs, as its page shows it."""

import re
from itertools import product

from impl_numpy import Transformer
from triptych.page.alignment import Aligned, align
from triptych.page.concepts import Code, Concept, evaluate, layers_of
from triptych_specs.config import TransformerConfig


class Sources:
    def __init__(self, config: TransformerConfig) -> None:
        self._config = config
        self._modules = [x for _, x in Transformer(config).named_modules()]  # without weights

    def of(self, concept: Concept) -> list[Aligned]:
        return [self._aligned(x, layers_of(self._config, concept.when)) for x in concept.code]

    def _aligned(self, code: Code, layers: list[TransformerConfig]) -> Aligned:
        absent = {
            name: None
            for name, when in code.absent.items()
            if all(evaluate(when, x) for x in layers)
        }
        selves = [{"self": x} for x in self._modules if type(x).__name__ == code.owner] or [{}]
        places = product(selves, layers, self._config.stacks)
        scopes = [{**absent, **x, "config": layer, "stack": stack} for x, layer, stack in places]
        return align(code.name, code.only, scopes)

    def undescribed(self, concepts: list[Concept]) -> list[str]:
        """The model's classes under `modern/` that none of these concepts shows."""
        shown = {code.owner for concept in concepts for code in concept.code}
        kinds = {type(module) for module in self._modules}
        return sorted({x.__name__ for x in kinds if ".modern." in x.__module__} - shown)


def notes_on(code: Code, aligned: Aligned) -> dict[str, str]:
    """By implementation, less those that quote a line which was left out."""
    return {
        impl: note
        for impl, note in code.notes.items()
        if all(quote in aligned.excerpts[impl].source for quote in re.findall("`(.+?)`", note))
    }
