"""From texts to a model's arguments."""

from collections.abc import Sequence

from triptych.models.running.batches import Batch, make_batch, pad_rows
from triptych.models.sources import Source
from triptych.models.text.tokenization import Encoding, Tokenizer
from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.errors import InputError

Text = str | tuple[str, str]


def encode_texts(
    config: TransformerConfig, tokenizer: Tokenizer, texts: Sequence[Text], limit: int | None = None
) -> list[Encoding]:
    """Each is cut to `limit` tokens if there is one, and otherwise refused if it is too long."""
    if not texts:
        raise InputError("there are no texts")
    for text in texts:
        is_pair = isinstance(text, tuple | list) and [type(part) for part in text] == [str, str]
        if not isinstance(text, str) and not is_pair:
            raise InputError(f"each text must be a string or a pair of strings, not {text!r:.60}")
    encodings = []
    for number, text in enumerate(texts, start=1):
        whole = [text] if isinstance(text, str) else list(text)
        parts = whole if limit else [tokenizer.excerpt(part, config.max_len) for part in whole]
        if parts != whole:
            raise InputError(f"text {number} has far more than {config.max_len} tokens (max_len)")
        encodings.append(tokenizer.encode(parts[0], parts[1] if parts[1:] else None, limit))
    _check_rows(config, config.stacks[0], [encoding.ids for encoding in encodings])
    return encodings


def input_batch(
    config: TransformerConfig, encodings: Sequence[Encoding], start: int | None = None
) -> Batch:
    """The first stack's arguments. With a `start` token, the decoder reads the same texts."""
    rows: dict[Stack, Sequence[Sequence[int]]] = {config.stacks[0]: [x.ids for x in encodings]}
    if start is not None:
        rows["decoder"] = [[start, *encoding.ids[:-1]] for encoding in encodings]
    batch = make_batch(config, rows)
    if config.has_encoder and config.type_vocab_size:
        batch.arguments["src_types"] = pad_rows([encoding.types for encoding in encodings])[0]
    return batch


def teacher_forced_batch(
    source: Source, texts: Sequence[Text], targets: Sequence[str] | None = None
) -> Batch:
    """Whole arguments. An encoder-decoder is made to write `targets`: by default, the texts."""
    config, tokenizer = source.config, source.tokenizer
    if tokenizer is None:
        raise InputError(f"{source.name} has no tokenizer, so it cannot read text")
    inputs = input_batch(config, encode_texts(config, tokenizer, texts))
    if len(config.stacks) == 1:
        if targets:
            raise InputError(f"{source.name} has one stack, so it takes no target text")
        return inputs
    targets = targets or [text if isinstance(text, str) else text[0] for text in texts]
    if len(targets) != len(texts):
        raise InputError(f"there are {len(texts)} texts, but {len(targets)} targets")
    start = source.start_token()
    rows = [[start, *tokenizer.encode_target(target)[:-1]] for target in targets]
    _check_rows(config, "decoder", rows)
    outputs = make_batch(config, {"decoder": rows})
    return Batch(inputs.arguments | outputs.arguments, inputs.src_padding, outputs.tgt_padding)


def _check_rows(config: TransformerConfig, stack: Stack, rows: list[list[int]]) -> None:
    for number, ids in enumerate(rows, start=1):
        if not 0 < len(ids) <= config.max_len:
            raise InputError(
                f"text {number} has {len(ids)} tokens, outside 1 to {config.max_len} (max_len)"
            )
        if config.positions_skip_padding and config.pad_id(stack) in ids:
            # transformers would attend to it, but from the position of padding.
            raise InputError(f"text {number} holds the pad token, which has no position here")
        if max(ids) >= (size := config.vocab_size(stack)):
            raise InputError(f"text {number} has the token id {max(ids)}, outside 0 to {size - 1}")
