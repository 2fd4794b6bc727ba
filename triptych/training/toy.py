"""A task that needs no files: lists of numbers, from German words into English ones.

It cannot be done word by word, because German says the units first: "zweiundvierzig".
"""

import numpy as np

from triptych.training.corpus import Corpus

_UNITS = [
    ("ein", "one"),
    ("zwei", "two"),
    ("drei", "three"),
    ("vier", "four"),
    ("fünf", "five"),
    ("sechs", "six"),
    ("sieben", "seven"),
    ("acht", "eight"),
    ("neun", "nine"),
]
_TENS = [
    ("zwanzig", "twenty"),
    ("dreißig", "thirty"),
    ("vierzig", "forty"),
    ("fünfzig", "fifty"),
    ("sechzig", "sixty"),
    ("siebzig", "seventy"),
    ("achtzig", "eighty"),
    ("neunzig", "ninety"),
]
_NUMBERS = [
    (f"{einer}und{zehner}", f"{tens}-{units}") for zehner, tens in _TENS for einer, units in _UNITS
]


def toy_corpora(num_training: int = 4000, num_validation: int = 200) -> tuple[Corpus, Corpus]:
    """Training and validation pairs, always the same, and with no pair in both."""
    random = np.random.default_rng(0)
    pairs: dict[str, str] = {}
    while len(pairs) < num_training + num_validation:
        chosen = random.integers(len(_NUMBERS), size=random.integers(2, 5))
        german, english = zip(*(_NUMBERS[index] for index in chosen), strict=True)
        pairs[" ".join(german)] = " ".join(english)
    sources, targets, name = list(pairs), list(pairs.values()), "the toy task's sentences"
    return (
        Corpus(name, sources[:num_training], targets[:num_training]),
        Corpus(name, sources[num_training:], targets[num_training:]),
    )
