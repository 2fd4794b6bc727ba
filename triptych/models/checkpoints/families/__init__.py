"""The model families that can be read and written. A new one is a file here and a line below."""

from triptych.models.checkpoints.families import qwen_next
from triptych.models.checkpoints.families.bart import Bart
from triptych.models.checkpoints.families.bert import Bert
from triptych.models.checkpoints.families.deepseek import DeepseekV3
from triptych.models.checkpoints.families.distilbert import DistilBert
from triptych.models.checkpoints.families.gemma import Gemma2, Gemma3, Gemma3WithImages
from triptych.models.checkpoints.families.glm import Glm4Moe
from triptych.models.checkpoints.families.gpt2 import Gpt2
from triptych.models.checkpoints.families.gpt_neox import GptNeoX
from triptych.models.checkpoints.families.gpt_oss import GptOss
from triptych.models.checkpoints.families.granite import Granite, Granite4
from triptych.models.checkpoints.families.llama import Llama
from triptych.models.checkpoints.families.marian import Marian
from triptych.models.checkpoints.families.minimax import MiniMaxM2
from triptych.models.checkpoints.families.mistral import Mistral, Mixtral
from triptych.models.checkpoints.families.olmo import Olmo2, Olmo3
from triptych.models.checkpoints.families.pegasus import Pegasus
from triptych.models.checkpoints.families.phi import Phi3
from triptych.models.checkpoints.families.qwen import Qwen2, Qwen3, Qwen3Moe, Qwen3WithImages
from triptych.models.checkpoints.families.roberta import Roberta, XlmRoberta
from triptych.models.checkpoints.families.smollm import SmolLm3
from triptych.models.checkpoints.families.t5 import T5
from triptych.models.checkpoints.family import Family
from triptych.models.checkpoints.native import Native
from triptych.system.config_files import Table
from triptych_specs.errors import InputError

# Of those that can express a model equally well, `export` takes the first.
FAMILIES: dict[str, type[Family]] = {
    "bart": Bart,
    "bert": Bert,
    "distilbert": DistilBert,
    "gemma2": Gemma2,
    "gemma3": Gemma3WithImages,
    "gemma3_text": Gemma3,
    "gpt2": Gpt2,
    "gpt_neox": GptNeoX,
    "llama": Llama,
    "marian": Marian,
    "ministral": Mistral,  # what transformers calls one that has layer_types
    "mistral": Mistral,
    "mixtral": Mixtral,
    "pegasus": Pegasus,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "roberta": Roberta,
    "t5": T5,
    "xlm-roberta": XlmRoberta,
    "granite": Granite,
    "granitemoehybrid": Granite4,
    "olmo2": Olmo2,
    "olmo3": Olmo3,
    "phi3": Phi3,
    "smollm3": SmolLm3,
    "deepseek_v3": DeepseekV3,
    "glm4_moe": Glm4Moe,
    "gpt_oss": GptOss,
    "minimax_m2": MiniMaxM2,
    "qwen3_vl": Qwen3WithImages,
    "qwen3_5": qwen_next.Qwen35WithImages,
    "qwen3_5_text": qwen_next.Qwen35,
    "qwen3_5_moe": qwen_next.Qwen35MoeWithImages,
    "qwen3_5_moe_text": qwen_next.Qwen35Moe,
    "qwen3_next": qwen_next.Qwen3Next,
}
OTHER_NAMES = {"kimi_k2": "deepseek_v3"}  # which transformers does not know


def family_of(table: Table) -> Family:
    """The family that a config.json belongs to."""
    if "format_version" in table:
        return Native(table)
    if "model_type" not in table:
        if _is_early_bert(table):
            return Bert({"model_type": "bert", **table})
        raise InputError("config.json has neither model_type nor format_version")
    model_type = OTHER_NAMES.get(str(table["model_type"]), str(table["model_type"]))
    if model_type not in FAMILIES:
        raise InputError(f"model_type {model_type!r} is not one of {', '.join(sorted(FAMILIES))}")
    return FAMILIES[model_type](table | {"model_type": model_type})


def _is_early_bert(table: Table) -> bool:
    """RoBERTa has the same keys with one segment type; ALBERT and ELECTRA add embedding_size."""
    if table.get("architectures"):
        return str(table["architectures"]).startswith("['Bert")
    has_keys = {"hidden_size", "type_vocab_size"} <= table.keys()
    return has_keys and table["type_vocab_size"] != 1 and "embedding_size" not in table
