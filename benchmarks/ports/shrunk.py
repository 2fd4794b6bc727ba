"""Ports that were written elsewhere, of shrunk architectures, and their settings one at a time."""

import copy
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import triptych
from triptych.models import foreign

_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0}
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
_LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
# Each is transformers' default config, with these changes.
ARCHITECTURES: dict[str, dict[str, object]] = {
    "llama": {
        "num_key_value_heads": 8,
        "rope_parameters": _LLAMA3,
        "max_position_embeddings": 65536,
    },
    "gemma2": {},
    "qwen3_moe": {"head_dim": 128},
    "cohere2": {},
    "stablelm": {},
    "deepseek_v3": {"rope_parameters": _YARN, "max_position_embeddings": 163840},
}
# For a setting that mlx-lm is given wrongly, what the module or the line that is named must say.
PLACES = {
    "eps": "norm",
    "rope_theta": "rope",
    "^sliding_window$": "attention|attn",
    "experts_per_tok": "mlp|moe",
    "softcapping": "tanh|softcap",
    "logit_scale": "logit_scale",
}
_NO_MATHEMATICS = re.compile(r"_id$|^use_cache|^return_|^output_|dropout|initializer|^is_enc|loss")

Table = dict[str, Any]


def shrunk(name: str, folder: Path) -> Path:
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(ARCHITECTURES.get(name, {})))
    (folder / f"{name}.json").write_text(config.to_json_string(use_diff=False), encoding="utf-8")
    return triptych.shrink(folder / f"{name}.json", folder / name).folder


def table_of(folder: Path) -> Table:
    return json.loads((folder / "config.json").read_text(encoding="utf-8"))


def alterations(table: Table) -> Iterator[tuple[str, Table]]:
    """The table with each setting changed in turn."""
    for key, value in table.items():
        options: list[tuple[str, object]] = []
        if isinstance(value, dict):
            options = [(f"{key}.{name}", inner) for name, inner in alterations(value)]
        elif isinstance(value, bool):
            options = [(key, not value)]
        elif isinstance(value, int | float):
            options = [(key, value + 1 if type(value) is int and value < 99 else value * 2)]
        elif isinstance(value, str) and "act" in key:
            options = [(key, "gelu" if value != "gelu" else "gelu_new")]
        elif isinstance(value, list) and value[::-1] != value:
            options = [(key, value[::-1])]
        yield from (
            (name, table | {key: x}) for name, x in options if not _NO_MATHEMATICS.search(key)
        )


def in_transformers(folder: Path, table: Table | None = None, dtype: str = "float32") -> Any:
    """With its default attention and experts, which are other code than the eager ones.

    It is None if the weights do not fit the table.
    """
    table = table or table_of(folder)
    try:
        with foreign.attempt("load"):
            config = transformers.CONFIG_MAPPING[table["model_type"]].from_dict(
                copy.deepcopy(table)
            )
            # Of the fused kinds of attention, none on a CPU has a cap.
            eager = {"attn_implementation": "eager"} if table.get("attn_logit_softcapping") else {}
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                folder, config=config, dtype=dtype, output_loading_info=True, **eager
            )
            model(torch.ones(1, 2, dtype=torch.long))
    except triptych.InputError:
        return None
    return None if report["missing_keys"] else model


def computes_otherwise(one: Any, other: Any) -> bool:
    """Whether a setting matters at all, by inputs that are longer and more than `diff` tries."""
    ids = torch.randint(
        3, one.config.vocab_size, (2, 160), generator=torch.Generator().manual_seed(0)
    )
    with torch.no_grad():
        return not torch.equal(one(ids).logits, other(ids).logits)


def in_mlx(folder: Path, table: Table | None = None) -> tuple[Any, Callable[..., object]]:
    """mlx-lm's model and its step. It reads older spellings of some settings."""
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.utils import load_model

    mx.disable_compile()  # which on a CPU needs a C++ compiler
    table = table or table_of(folder)
    rotary = dict(table.get("rope_parameters") or {})
    older = {
        key: rotary.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rotary
    }
    older["rope_scaling"] = None if rotary.get("rope_type", "default") == "default" else rotary
    older |= {"num_experts": table["num_local_experts"]} if "num_local_experts" in table else {}
    model, _ = load_model(folder, model_config=table | older)

    def step(ids: object, cache: object) -> object:
        cache = cache or make_prompt_cache(model)
        return model(ids, cache=cache), cache

    return model, step
