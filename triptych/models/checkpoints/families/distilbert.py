"""DistilBERT: BERT without segment types, under other names."""

from triptych.models.checkpoints.families.bert import Bert
from triptych.models.checkpoints.family import Family
from triptych.models.checkpoints.heads import USUAL_HEADS, Head
from triptych.models.checkpoints.rules import activation_in


class DistilBert(Family):
    architecture = "DistilBertModel"
    heads = USUAL_HEADS | {"sequence": Head("classifier", True, "pre_classifier", "relu")}
    fields = {
        "src_vocab_size": "vocab_size",
        "src_pad_id": "pad_token_id",
        "d_model": "dim",
        "num_heads": "n_heads",
        "d_ff": "hidden_dim",
        "num_encoder_layers": "n_layers",
        "max_len": "max_position_embeddings",
        "dropout": "dropout",
    }
    defaults = {
        "vocab_size": 30522,
        "dim": 768,
        "n_layers": 6,
        "n_heads": 12,
        "hidden_dim": 3072,
        "max_position_embeddings": 512,
        "activation": "gelu",
        "dropout": 0.1,
        "pad_token_id": 0,
    }
    aliases = {
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }
    fixed = Bert.fixed
    always = Bert.always | {"layer_norm_eps": 1e-12}
    rules = (activation_in("activation"),)
    more_dropouts = ("attention_dropout", "qa_dropout", "seq_classif_dropout")
    prefix = "distilbert."
    names = {
        r"encoder\.embedding\.": "embeddings.",
        r"\.tokens": ".word_embeddings",
        r"\.positions": ".position_embeddings",  # stored even if they are sinusoids
        r"\.norm": ".LayerNorm",
        r"encoder\.layers": "transformer.layer",
        r"self_attention\.(q|k|v|out)(uery|ey|alue|put)": r"attention.\1_lin",
        r"self_attention_norm": "sa_layer_norm",
        r"feed_forward\.hidden": "ffn.lin1",
        r"feed_forward\.output": "ffn.lin2",
        r"feed_forward_norm": "output_layer_norm",
    }
    other_names = Bert.other_names
