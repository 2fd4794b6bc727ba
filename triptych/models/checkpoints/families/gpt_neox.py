"""GPT-NeoX (Pythia): parallel sublayers, part of each head turned, Q, K and V packed by head."""

from triptych.models.checkpoints.families.decoder import DECODER
from triptych.models.checkpoints.family import Family, Packing
from triptych.models.checkpoints.heads import SCORE, USUAL_HEADS
from triptych.models.checkpoints.rotary import rotary
from triptych.models.checkpoints.rules import ATTENTION_BIAS, TIED, activation_in


class GptNeoX(Family):
    architecture = "GPTNeoXForCausalLM"
    heads = USUAL_HEADS | SCORE
    heads_divide_width = True
    fields = {
        "tgt_vocab_size": "vocab_size",
        "d_model": "hidden_size",
        "num_heads": "num_attention_heads",
        "d_ff": "intermediate_size",
        "num_decoder_layers": "num_hidden_layers",
        "dropout": "hidden_dropout",
        "layer_norm_eps": "layer_norm_eps",
        "parallel_sublayers": "use_parallel_residual",
    }
    defaults = {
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
    fixed = {"is_causal": True, "is_encoder_decoder": False}
    always = DECODER
    rules = (
        activation_in("hidden_act"),
        rotary(base_key="rotary_emb_base", fraction_key="rotary_pct"),
        ATTENTION_BIAS,
        TIED,
    )
    more_dropouts = ("classifier_dropout",)
    prefix = "gpt_neox."
    names = {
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
    other_names = {"^embed_out": "lm_head"}  # as transformers 5 calls it
    packings = (Packing("query_key_value", ("query", "key", "value"), lambda x: x.num_heads),)
