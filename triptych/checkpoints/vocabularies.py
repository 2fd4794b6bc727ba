"""Tokenizers for older checkpoints, which have vocabulary files and no tokenizer.json."""

import tokenizers
from tokenizers import implementations, processors

from triptych.checkpoints.files import Files
from triptych.text.tokenization import JsonTokenizer, reading

_BYTE_PAIR_SPECIALS = ("<s>", "</s>", "<pad>", "<unk>", "<|endoftext|>")


def byte_pairs(files: Files, wrap: bool) -> JsonTokenizer | None:
    """GPT-2's and BART's: vocab.json and merges.txt. BART's `wrap`s the text in <s> and </s>."""
    vocab = files.find("vocab.json")
    if vocab is None:
        return None
    merges, settings = files.require("merges.txt"), files.json("tokenizer_config.json") or {}
    with reading(vocab):
        tokenizer = implementations.ByteLevelBPETokenizer(
            str(vocab), str(merges), add_prefix_space=settings.get("add_prefix_space", False)
        )
        known = tokenizer.get_vocab()
        specials = [token for token in _BYTE_PAIR_SPECIALS if token in known]
        mask = [tokenizers.AddedToken("<mask>", lstrip=True)] if "<mask>" in known else []
        tokenizer.add_special_tokens([*specials, *mask])
        if wrap:
            end, start = ("</s>", known["</s>"]), ("<s>", known["<s>"])
            tokenizer.post_processor = processors.RobertaProcessing(end, start)
        return JsonTokenizer(tokenizers.Tokenizer.from_str(tokenizer.to_str()))


def word_pieces(files: Files) -> JsonTokenizer | None:
    """BERT's: vocab.txt."""
    vocab = files.find("vocab.txt")
    if vocab is None:
        return None
    settings = files.json("tokenizer_config.json") or {}
    with reading(vocab):
        tokenizer = implementations.BertWordPieceTokenizer(
            str(vocab),
            lowercase=settings.get("do_lower_case", True),
            strip_accents=settings.get("strip_accents"),
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        )
        return JsonTokenizer(tokenizers.Tokenizer.from_str(tokenizer.to_str()))
