"""T5: two pre-norm stacks with RMSNorm, a relative bias, no other bias, and unscaled scores.

Version 1.1 (and Flan-T5) gates its feed-forward layers, and has a head of its own.
"""

from triptych.models.checkpoints.equivalence import Fields
from triptych.models.checkpoints.family import Family, unsupported
from triptych.models.checkpoints.rules import activation, activation_name
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig

MAX_LEN = 8192  # the model has no limit of its own


class T5(Family):
    architecture = "T5ForConditionalGeneration"
    starts_with = ("pad",)
    fields = {
        "src_vocab_size": "vocab_size",
        "src_pad_id": "pad_token_id",
        "d_model": "d_model",
        "num_heads": "num_heads",
        "head_size": "d_kv",
        "d_ff": "d_ff",
        "num_encoder_layers": "num_layers",
        "dropout": "dropout_rate",
        "layer_norm_eps": "layer_norm_epsilon",
        "relative_buckets": "relative_attention_num_buckets",
        "relative_max_distance": "relative_attention_max_distance",
    }
    defaults = {
        "vocab_size": 32128,
        "d_model": 512,
        "d_kv": 64,
        "d_ff": 2048,
        "num_layers": 6,
        "num_decoder_layers": None,
        "num_heads": 8,
        "relative_attention_num_buckets": 32,
        "relative_attention_max_distance": 128,
        "dropout_rate": 0.1,
        "layer_norm_epsilon": 1e-6,
        "feed_forward_proj": "relu",
        **dict.fromkeys(["pad_token_id", "decoder_start_token_id"], 0),
    }
    aliases = {
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    }
    fixed = {"is_causal": None}
    always = {
        "tgt_pad_id": None,  # decoding starts from the pad id, which must stay visible
        "max_len": MAX_LEN,
        "norm": "rms",
        "norm_first": True,
        "final_norm": True,
        "positions": "relative",
        "attention_scale": 1.0,
        "scale_embeddings": False,
        **dict.fromkeys(["attention_bias", "feed_forward_bias", "output_bias"], False),
    }
    shared_table = "shared.weight"
    tying = "all"  # in transformers, whatever config.json says
    names = {
        r"embedding\.tokens": "embed_tokens",
        r"^output": "lm_head",
        r"^(encoder|decoder)\.norm": r"\1.final_layer_norm",
        r"attention\.(q|k|v|o)(uery|ey|alue|utput)": r"attention.\1",
        r"kernel\.relative_bias": "relative_attention_bias",
        r"(encoder.*)\.feed_forward": r"\1.layer.1.DenseReluDense",
        r"\.feed_forward": ".layer.2.DenseReluDense",
        r"\.self_attention": ".layer.0.SelfAttention",
        r"\.cross_attention": ".layer.1.EncDecAttention",
        r"(Dense|Attention)_norm": r"\1.layer_norm",
        r"\w+(Dense|Attention)\.layer_norm": "layer_norm",
        r"\.layers\.": ".block.",
        r"Dense\.output": "Dense.wo",
        r"Dense\.gate": "Dense.wi_0",
    }

    def read(self, table: Table) -> Fields:
        *kind, function = table["feed_forward_proj"].split("-")
        if kind not in ([], ["gated"]):
            raise unsupported("feed_forward_proj", table["feed_forward_proj"])
        function = "gelu_new" if kind and function == "gelu" else function
        # A config that transformers 5 has saved says "tied" for both versions.
        is_first_version = table.get("tie_word_embeddings") is not False
        is_first_version = table.get("scale_decoder_outputs", is_first_version)
        has_decoder = table.get("architectures") != ["T5EncoderModel"]
        has_decoder &= table.get("is_encoder_decoder") is not False
        decoder_layers = table["num_decoder_layers"] or self.written.get("num_layers", 6)
        return {
            "tgt_vocab_size": table["vocab_size"],
            "num_decoder_layers": decoder_layers if has_decoder else 0,
            "activation": activation(table.get("dense_act_fn", function)),
            "gated_feed_forward": table.get("is_gated_act", bool(kind)),
            "logit_scale": table["d_model"] ** -0.5 if is_first_version else 1.0,
            "tie_embeddings": "all" if is_first_version else "inputs",
        }

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        gated = "gated-" if config.gated_feed_forward else ""
        function = activation_name(config)
        # "gated-gelu" stands for the tanh form, so the exact one goes by its other name.
        function = "gelu_python" if gated and function == "gelu" else function
        is_first_version = config.logit_scale != 1
        keys: Table = {
            "num_layers": config.num_encoder_layers or 1,  # it always has an encoder
            "num_decoder_layers": config.num_decoder_layers or None,
            "feed_forward_proj": gated + function,
            "scale_decoder_outputs": is_first_version,
            "tie_word_embeddings": is_first_version,
            # transformers gives the decoder's cache as many layers as the encoder has.
            "use_cache": config.num_decoder_layers <= config.num_encoder_layers,
        }
        return keys if config.has_decoder else keys | {"architectures": ["T5EncoderModel"]}

    def stored_name(self, name: str) -> str:
        hidden = "Dense.wi_1" if self.config.gated_feed_forward else "Dense.wi"
        return super().stored_name(name).replace("Dense.hidden", hidden)
