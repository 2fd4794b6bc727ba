"""The tokenizer that a run learns: byte-level BPE, with one vocabulary for all of its text."""

from collections.abc import Iterable

from tokenizers import (
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from triptych.models.text import tokenization
from triptych_specs.errors import InputError

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>"]
PAD_ID, START_ID, END_ID = range(3)
SMALLEST_VOCABULARY = len(SPECIAL_TOKENS) + 256


def train_tokenizer(lines: Iterable[str], vocab_size: int, sentences: bool = True) -> Tokenizer:
    """At most `vocab_size` subwords. Every byte is one of them, so no text is ever unknown.

    `sentences` are stripped and given an end token. Running text keeps every space and newline.
    """
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=sentences)
    if sentences:
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Strip()])
        # The prefix space lets a first word share its subwords with the others. It is not text.
        tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])
        end = SPECIAL_TOKENS[END_ID]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"$A {end}", special_tokens=[(end, END_ID)]
        )
    else:
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.decoder = decoders.Sequence([decoders.ByteLevel()])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(lines, trainer)
    return tokenizer


def require_known(
    rows: list[list[int]], tokenizer: tokenization.Tokenizer, vocab_size: int
) -> None:
    """A pretrained model's tokenizer may have more tokens than its table has rows."""
    largest = max((max(row) for row in rows if row), default=0)
    if largest >= vocab_size:
        raise InputError(
            f"the text has the token {tokenizer.piece(largest)!r}, whose id {largest} is outside "
            f"the model's vocabulary of {vocab_size}"
        )
