"""A Llama checkpoint as llama.cpp's file, in float16 and without a tokenizer: it is given ids."""

import argparse
from pathlib import Path

import numpy as np

from triptych.models.sources import Source, resolve
from triptych_specs.weights import Weight

FILE = "model.gguf"
# Llama's design at any size, without scaled rotary positions.
OPTIONS = {
    *("tgt_vocab_size", "d_model", "num_heads", "num_kv_heads", "d_ff", "max_len", "dropout"),
    *("num_encoder_layers", "num_decoder_layers", "tgt_pad_id", "tie_embeddings=decoder"),
    *("norm=rms", "layer_norm_eps", "norm_first", "final_norm", "scale_embeddings"),
    *("positions=rotary_halves", "rotary_base", "activation=silu", "gated_feed_forward"),
    *("attention_bias", "feed_forward_bias", "output_bias"),
}

_OUTSIDE_LAYERS = {
    "decoder.embedding.tokens": "token_embd",
    "decoder.norm": "output_norm",
    "output": "output",
}
_IN_A_LAYER = {
    "self_attention_norm": "attn_norm",
    "self_attention.query": "attn_q",
    "self_attention.key": "attn_k",
    "self_attention.value": "attn_v",
    "self_attention.output": "attn_output",
    "feed_forward_norm": "ffn_norm",
    "feed_forward.gate": "ffn_gate",
    "feed_forward.hidden": "ffn_up",
    "feed_forward.output": "ffn_down",
}


def write(source: Source, path: Path) -> None:
    import gguf

    config, writer = source.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.tgt_vocab_size)
    writer.add_context_length(config.max_len)
    writer.add_block_count(config.num_decoder_layers)
    writer.add_embedding_length(config.d_model)
    writer.add_feed_forward_length(config.d_ff)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_layer_norm_rms_eps(config.layer_norm_eps)
    writer.add_rope_freq_base(config.rotary_base)
    for name, weight in source.weights().items():
        theirs = _their_name(name.removesuffix(".weight"))
        writer.add_tensor(f"{theirs}.weight", _their_layout(theirs, weight, config.d_head))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _their_name(module: str) -> str:
    if module in _OUTSIDE_LAYERS:
        return _OUTSIDE_LAYERS[module]
    index, _, part = module.removeprefix("decoder.layers.").partition(".")
    return f"blk.{index}.{_IN_A_LAYER[part]}"


def _their_layout(name: str, weight: Weight, d_head: int) -> Weight:
    if weight.ndim == 1:
        return weight  # norms stay in float32
    matrix = weight if name == "token_embd" else weight.T
    if name.endswith(("attn_q", "attn_k")):
        # It rotates neighbouring dimensions, where the checkpoint pairs a head's two halves.
        halves = matrix.reshape(-1, 2, d_head // 2, matrix.shape[1])
        matrix = halves.swapaxes(1, 2).reshape(matrix.shape)
    return np.ascontiguousarray(matrix, np.float16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    given = parser.parse_args()
    given.output_dir.mkdir(exist_ok=True)
    write(resolve(given.model), given.output_dir / FILE)
