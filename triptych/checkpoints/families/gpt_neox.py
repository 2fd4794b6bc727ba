"""GPT-NeoX (Pythia): parallel sublayers, part of each head turned, Q, K and V packed by head."""

from dataclasses import replace
from typing import Any, ClassVar

from triptych.checkpoints.family import Family, Table, activation, part_of_qkv
from triptych.checkpoints.location import Location
from triptych.checkpoints.rotary import rope_parameters, rotary_fields
from triptych_specs.config import TransformerConfig


class GptNeoX(Family):
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 50432,
        "hidden_size": 6144,
        "num_hidden_layers": 44,
        "num_attention_heads": 64,
        "intermediate_size": 24576,
        "hidden_act": "gelu",
        "hidden_dropout": 0.0,
        "max_position_embeddings": 2048,
        "layer_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "use_parallel_residual": True,
        "attention_bias": True,
        "rotary_emb_base": 10000.0,
        "rotary_pct": 0.25,
    }
    fixed: ClassVar[dict[str, Any]] = {"is_causal": True, "is_encoder_decoder": False}
    prefix = r"gpt_neox\."
    names: ClassVar[dict[str, str]] = {
        r"^decoder\.norm": "final_layer_norm",
        r"^decoder\.": "",
        r"embedding\.tokens": "embed_in",
        r"^output": "embed_out",
        r"self_attention\.(query|key|value)": "attention.query_key_value",
        r"self_attention\.output": "attention.dense",
        r"self_attention_norm": "input_layernorm",
        r"feed_forward\.hidden": "mlp.dense_h_to_4h",
        r"feed_forward\.output": "mlp.dense_4h_to_h",
        r"feed_forward_norm": "post_attention_layernorm",
    }

    def read_config(self, table: Table) -> TransformerConfig:
        parameters = rope_parameters(
            table, rope_theta=table["rotary_emb_base"], partial_rotary_factor=table["rotary_pct"]
        )
        return TransformerConfig(
            tgt_vocab_size=table["vocab_size"],
            tgt_pad_id=None,  # every id is a token
            d_model=table["hidden_size"],
            num_heads=table["num_attention_heads"],
            d_ff=table["intermediate_size"],
            num_encoder_layers=0,
            num_decoder_layers=table["num_hidden_layers"],
            dropout=table["hidden_dropout"],
            activation=activation(table["hidden_act"]),
            layer_norm_eps=table["layer_norm_eps"],
            norm_first=True,
            final_norm=True,
            parallel_sublayers=table["use_parallel_residual"],
            **rotary_fields(parameters, table["max_position_embeddings"]),
            rotary_fraction=parameters["partial_rotary_factor"],
            scale_embeddings=False,
            attention_bias=table["attention_bias"],
            output_bias=False,
            tie_embeddings="decoder" if table["tie_word_embeddings"] else "none",
        )

    def locate(self, name: str) -> Location:
        location = super().locate(name)
        if name == "output.weight":  # as transformers 5 calls it
            return replace(location, names=("embed_out.weight", "lm_head.weight", *location.names))
        if packed := part_of_qkv(name):
            return replace(location, packed=packed, groups=self.config.num_heads)
        return location
