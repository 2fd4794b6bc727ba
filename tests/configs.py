"""Configs for tests, in which no two sizes are equal, so that no mixed-up axis goes unnoticed."""

from hypothesis import strategies as st

from tests.support import TINY
from triptych import TransformerConfig

# With TINY itself, these cover every value of every choice.
VARIANTS = {
    "paper": TINY,
    "bart-like": TINY.replace(
        tgt_vocab_size=37,
        tie_embeddings="all",
        positions="learned",
        position_offset=2,
        embedding_norm=True,
        scale_embeddings=False,
        activation="gelu",
        src_pad_id=1,
        tgt_pad_id=5,
        layer_norm_eps=1e-3,
    ),
    "encoder": TINY.replace(
        num_decoder_layers=0,
        type_vocab_size=3,
        positions="sinusoidal_halves",
        activation="silu",
        attention_bias=False,
    ),
    "decoder": TINY.replace(
        num_encoder_layers=0,
        tgt_pad_id=None,
        norm_first=True,
        final_norm=True,
        tie_embeddings="decoder",
        activation="gelu_tanh",
        feed_forward_bias=False,
        output_bias=False,
    ),
}


@st.composite
def cases(draw):
    """A config, and (batch size, source length, target length)."""
    batch, src_len, tgt_len, heads, d_head = draw(st.permutations([2, 3, 4, 5, 7]))
    encoders, decoders = draw(st.sampled_from([(1, 2), (2, 1), (2, 0), (0, 2)]))
    tie = draw(st.sampled_from(["none", "decoder", "all"]))
    is_odd = heads * d_head % 2
    positions = ["learned"] if is_odd else ["sinusoidal", "sinusoidal_halves", "learned"]
    flags = "norm_first final_norm embedding_norm scale_embeddings"
    flags += " attention_bias feed_forward_bias output_bias"
    config = TransformerConfig(
        src_vocab_size=17,
        tgt_vocab_size=17 if tie == "all" else 19,
        d_model=heads * d_head,
        num_heads=heads,
        d_ff=11,
        num_encoder_layers=encoders,
        num_decoder_layers=decoders,
        max_len=draw(st.sampled_from([7, 13])),
        src_pad_id=draw(st.sampled_from([0, 16, None])),
        tgt_pad_id=draw(st.sampled_from([0, 3, None])),
        activation=draw(st.sampled_from(["relu", "gelu", "gelu_tanh", "silu"])),
        layer_norm_eps=draw(st.sampled_from([1e-5, 1e-12, 0.1])),
        positions=draw(st.sampled_from(positions)),
        position_offset=draw(st.sampled_from([0, 2])),
        type_vocab_size=draw(st.sampled_from([0, 1, 3])),
        tie_embeddings=tie,
        **{flag: draw(st.booleans()) for flag in flags.split()},
    )
    return config, (batch, src_len, tgt_len)
