"""GPT-2: a pre-norm decoder, whose layers store (in, out) matrices with Q, K and V packed."""

from triptych.models.checkpoints.equivalence import Fields
from triptych.models.checkpoints.families.decoder import DECODER
from triptych.models.checkpoints.family import Family, Packing
from triptych.models.checkpoints.heads import SCORE, USUAL_HEADS
from triptych.models.checkpoints.rules import TIED, activation_in
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig


class Gpt2(Family):
    architecture = "GPT2LMHeadModel"
    heads = USUAL_HEADS | SCORE
    fields = {
        "tgt_vocab_size": "vocab_size",
        "d_model": "n_embd",
        "num_heads": "n_head",
        "num_decoder_layers": "n_layer",
        "max_len": "n_positions",
        "dropout": "resid_pdrop",
        "layer_norm_eps": "layer_norm_epsilon",
    }
    defaults = {
        "vocab_size": 50257,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "n_positions": 1024,
        "activation_function": "gelu_new",
        "resid_pdrop": 0.1,
        "scale_attn_weights": True,
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": True,
    }
    aliases = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }
    fixed = {
        "is_causal": True,
        "is_encoder_decoder": False,
        "scale_attn_by_inverse_layer_idx": False,
        "add_cross_attention": False,
    }
    always = DECODER | {"positions": "learned"}
    rules = (activation_in("activation_function"), TIED)
    more_dropouts = ("attn_pdrop", "summary_first_dropout", "classifier_dropout")
    prefix = "transformer."
    names = {
        r"decoder\.embedding\.tokens": "wte",
        r"decoder\.embedding\.positions": "wpe",
        r"decoder\.norm": "ln_f",
        r"decoder\.layers": "h",
        r"self_attention\.(query|key|value)": "attn.c_attn",
        r"self_attention\.output": "attn.c_proj",
        r"self_attention_norm": "ln_1",
        r"feed_forward\.hidden": "mlp.c_fc",
        r"feed_forward\.output": "mlp.c_proj",
        r"feed_forward_norm": "ln_2",
        r"^output": "lm_head",
    }
    packings = (Packing("c_attn", ("query", "key", "value")),)
    input_first = r"\.layers\."

    def read(self, table: Table) -> Fields:
        return {
            "d_ff": table.get("n_inner") or 4 * table["n_embd"],
            "attention_scale": None if table["scale_attn_weights"] else 1.0,
        }

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        return {
            "n_inner": config.d_ff,
            "scale_attn_weights": config.attention_scale != 1,
            "embd_pdrop": config.dropout,
        }
