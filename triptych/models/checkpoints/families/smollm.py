"""SmolLM3: Llama, with layers that have no positions."""

from triptych.models.checkpoints.equivalence import Fields, spelled_out
from triptych.models.checkpoints.families.llama import Llama
from triptych.models.checkpoints.rules import pattern_of, windows
from triptych.system.config_files import Table
from triptych_specs.config import TransformerConfig


def _rotates(table: Table, index: int) -> bool:
    """Despite its name, `no_rope_layers` has a 1 for each layer that does."""
    if table.get("no_rope_layers") is None:
        return bool((index + 1) % table["no_rope_layer_interval"])
    return bool(table["no_rope_layers"][index])


class SmolLm3(Llama):
    architecture = "SmolLM3ForCausalLM"
    heads_divide_width = False
    defaults = Llama.defaults | {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "no_rope_layer_interval": 4,
        "use_sliding_window": False,
        "sliding_window": None,
        "pad_token_id": 128004,
    }
    rules = (*Llama.rules, windows(lambda x, i: x["use_sliding_window"] and not _rotates(x, i)))

    def read(self, table: Table) -> Fields:
        return {"rotary_pattern": pattern_of(table, lambda index: "nr"[_rotates(table, index)])}

    @classmethod
    def write(cls, config: TransformerConfig) -> Table:
        return {
            "no_rope_layers": [int(x == "r") for x in spelled_out(config)["rotary_pattern"]],
            "use_sliding_window": config.window is not None,
        }
