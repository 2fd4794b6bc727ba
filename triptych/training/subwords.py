"""The tokenizer that a run learns: byte-level BPE, one vocabulary for both languages."""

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

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>"]
PAD_ID, START_ID, END_ID = range(3)
SMALLEST_VOCABULARY = len(SPECIAL_TOKENS) + 256


def train_tokenizer(lines: Iterable[str], vocab_size: int) -> Tokenizer:
    """At most `vocab_size` subwords. Every byte is one of them, so no text is ever unknown."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Strip()])
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    # The prefix space lets a first word share its subwords with the others. It is not text.
    tokenizer.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])
    end = SPECIAL_TOKENS[END_ID]
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"$A {end}", special_tokens=[(end, END_ID)]
    )
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(lines, trainer)
    return tokenizer
