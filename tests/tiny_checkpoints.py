"""Tiny random models of each family, made and run by transformers: the outside reference."""

import io
import json

import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import implementations

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

FAMILIES = ("bart", "bert", "gpt2", "marian")
TEXTS = ["Two dogs play in the snow.", "A child sleeps.", "The old man reads a very long book."]

_STACKS = {
    "d_model": 24,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 40,
    "decoder_ffn_dim": 40,
    "max_position_embeddings": 96,
}
_CLASSES = {
    "bart": "BartForConditionalGeneration",
    "bert": "BertForPreTraining",
    "gpt2": "GPT2LMHeadModel",
    "marian": "MarianMTModel",
}


def save_tiny(family, folder, **changes):
    folder.mkdir()
    tokenizer = _TOKENIZERS[family](folder)
    tokenizer.save_pretrained(folder)
    fields = {"vocab_size": len(tokenizer), **_fields(family, tokenizer), **changes}
    torch.manual_seed(0)
    model = getattr(transformers, _CLASSES[family])(
        transformers.AutoConfig.for_model(family, **fields)
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if family != "marian" or "embed_positions" not in name:
                parameter.add_(0.2 * torch.randn_like(parameter))
        if family == "marian":
            model.final_logits_bias.normal_(std=0.5)
            model.final_logits_bias[0, tokenizer.eos_token_id] = 1.5  # so that some outputs end
    model.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in edit(load_file(path)).items()}
    save_file(tensors, path, metadata={"format": "pt"})


def language_model(config):
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    if hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    is_encoder = "bert" in config.model_type
    return transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM


def load_reference(folder, **options):
    """The model and the tokenizer, as transformers reads them."""
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModel if "bert" in config.model_type else language_model(config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return model.from_pretrained(folder, **options).eval(), tokenizer


def reference_output(model, arguments, batch):
    """What transformers makes of our arguments."""
    tensors = {name: torch.tensor(array) for name, array in arguments.items()}
    padding = batch.tgt_padding if batch.src_padding is None else batch.src_padding
    inputs = {"input_ids": tensors.get("src", tensors.get("tgt"))}
    inputs["attention_mask"] = torch.tensor(~padding).long()
    if "src" in tensors and "tgt" in tensors:
        inputs["decoder_input_ids"] = tensors["tgt"]
    if "src_types" in tensors:
        inputs["token_type_ids"] = tensors["src_types"]
    with torch.no_grad():
        return model(**inputs)[0].numpy()


def reference_tokens(model, tokenizer, text, **settings):
    """The new tokens that transformers generates for one text alone."""
    ids = tokenizer(text, return_tensors="pt").input_ids
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0].tolist()
    return output[1 if model.config.is_encoder_decoder else ids.shape[1] :]


def _fields(family, tokenizer):
    end, pad = tokenizer.eos_token_id, tokenizer.pad_token_id
    return {
        "bart": _STACKS,
        "bert": {
            "hidden_size": 24,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "intermediate_size": 40,
            "max_position_embeddings": 96,
        },
        "gpt2": {"n_embd": 24, "n_layer": 2, "n_head": 4, "n_positions": 96}
        | {"bos_token_id": end, "eos_token_id": end},
        "marian": _STACKS
        | {"activation_function": "swish", "scale_embedding": True}
        | {"pad_token_id": pad, "decoder_start_token_id": pad},
    }[family]


def _byte_pairs(folder, kind, specials):
    trained = implementations.ByteLevelBPETokenizer()
    trained.train_from_iterator(TEXTS * 2, 300, special_tokens=specials, show_progress=False)
    trained.save_model(str(folder))
    return kind.from_pretrained(folder)


def _word_pieces(folder):
    words = sorted({word for text in TEXTS for word in text.lower().rstrip(".").split()})
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    (folder / "vocab.txt").write_text("\n".join([*specials, ".", "##s", *words]) + "\n")
    return transformers.BertTokenizer.from_pretrained(folder)


def _sentence_pieces(folder):
    pieces = ["</s>", "<unk>", ">>deu<<"]
    for name, texts in (("source", TEXTS), ("target", [*TEXTS, "Zwei Hunde spielen im Schnee."])):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=model,
            vocab_size=45,
            hard_vocab_limit=False,
            minloglevel=2,
        )
        (folder / f"{name}.spm").write_bytes(model.getvalue())
        processor = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
        pieces += [processor.id_to_piece(i) for i in range(3, len(processor))]
    vocabulary = {piece: i for i, piece in enumerate(dict.fromkeys([*pieces, "<pad>"]))}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    files = (str(folder / name) for name in ("source.spm", "target.spm", "vocab.json"))
    return transformers.MarianTokenizer(*files)


_TOKENIZERS = {
    "bart": lambda folder: _byte_pairs(
        folder, transformers.BartTokenizer, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    ),
    "bert": _word_pieces,
    "gpt2": lambda folder: _byte_pairs(folder, transformers.GPT2Tokenizer, ["<|endoftext|>"]),
    "marian": _sentence_pieces,
}
