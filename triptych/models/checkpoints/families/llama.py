"""Llama: the usual decoder, which may have biases."""

from triptych.models.checkpoints.families.decoder import Decoder
from triptych.models.checkpoints.rules import ATTENTION_BIAS


class Llama(Decoder):
    architecture = "LlamaForCausalLM"
    heads_divide_width = True
    fields = Decoder.fields | {"feed_forward_bias": "mlp_bias"}
    rules = (*Decoder.rules, ATTENTION_BIAS)
