"""The parts of a model that transformers builds, told by the names and classes of its modules."""

import re
from collections import Counter
from functools import cached_property

from triptych.models import foreign
from triptych.system.config_files import Table
from triptych_specs.errors import InputError

# Patterns for a trail such as "layers:modulelist.0:llamadecoderlayer.mlp:llamamlp.weight". The
# first that matches names the part.
_IN_THE_TEXT_MODEL = {
    "norms": r"norm(gated)?\.\w+$",
    "experts": r"\.experts:|parallelexperts\.",
    "feed_forward": r"(mlp|moe|ffn|ff|feed_?forward|router|intermediate|fc\d)[.:]|layer\.output:",
    "mixers": r"(attention|attn|mixer|mamba|deltanet|shortconv|recurrentblock|lstmlayer)[.:]",
    "embeddings": r"embed",
    "output": r"(head|classifier|cls|pooler|score|output_projection|proj_out|qa_outputs)[.:]",
    "other": "",
}
_BESIDE_IT = {"audio": r"audio|speech", "vision": r"vis(ion|ual)|image|video", "connectors": ""}
_CHOSEN = ("top_k", "num_experts_per_tok", "top_k_experts")


class Foreign:
    """transformers' model for a config.json. It is built only when it is needed."""

    def __init__(self, table: Table) -> None:
        self.table = table

    @cached_property
    def model(self) -> "foreign.PreTrainedModel":
        return foreign.build_empty(self.table, "bfloat16")

    @cached_property
    def parts(self) -> dict[str, str]:
        """The part of each parameter. A tied one is listed once, and a table as an embedding."""
        config = self.model.config
        text = config.get_text_config()
        trails, in_text = {"": ""}, {"": text is config or config.is_encoder_decoder}
        for name, module in list(self.model.named_modules(remove_duplicate=False))[1:]:
            parent, _, own = name.rpartition(".")
            trails[name] = f"{trails[parent]}{own}:{type(module).__name__}.".lower()
            is_text = type(getattr(module, "config", None)) is type(text) or own == "lm_head"
            in_text[name] = in_text[parent] or is_text
        parts, first_names = {}, dict[int, str]()
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            home, _, own = name.rpartition(".")
            trail = trails[home] + own if in_text[home] else name
            patterns = _IN_THE_TEXT_MODEL if in_text[home] else _BESIDE_IT
            part = next(part for part, x in patterns.items() if re.search(x, trail))
            if (
                first := first_names.setdefault(id(parameter), name)
            ) == name or part == "embeddings":
                parts[first] = part
        return parts

    @cached_property
    def sizes(self) -> Counter[str]:
        sizes: Counter[str] = Counter()
        for name, parameter in self.model.named_parameters():
            sizes[self.parts[name]] += parameter.numel()
        return sizes

    def made_up(self) -> list[str]:
        config = self.model.config
        absent = (x for x in config.sub_configs if x not in self.table and getattr(config, x, None))
        return [f"config.json has no {key}, so transformers' default is counted." for key in absent]

    def idle_parameters(self) -> int:
        """Those of the experts that a token does not go through."""
        blocks: Counter[str] = Counter()
        for name in (name for name, part in self.parts.items() if part == "experts"):
            block = name.split(".experts.")[0] if ".experts." in name else name.rsplit(".", 2)[0]
            blocks[block] += self.model.get_parameter(name).numel()
        unknown = InputError("its layers name no fixed number of experts for a token")
        if not blocks and any(type(x).__name__.endswith("MoE") for x in self.model.modules()):
            raise unknown
        idle, text = 0, vars(self.model.config.get_text_config())
        named = {text[key] for key in _CHOSEN[1:] if key in text}
        for block, size in blocks.items():
            modules = self.model.get_submodule(block).modules()
            inside = [x for module in modules for x in vars(module).items()]
            experts = {n for key, n in inside if key == "num_experts"}
            chosen = {n for key, n in inside if key in _CHOSEN} or named
            if (
                len(experts) != 1
                or len(chosen) != 1
                or None in chosen
                or dict(inside).get("zero_expert_num")
            ):
                raise unknown
            idle += size - size * max(chosen) // max(experts)
        return idle
