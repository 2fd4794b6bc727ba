"""The bytes of quantised weights, as a checkpoint's quantization_config implies them."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from triptych.counting.foreign_parts import Foreign
from triptych.counting.subject import TOWERS
from triptych.models import foreign
from triptych.system.config_files import Table
from triptych_specs.errors import InputError


@dataclass(frozen=True)
class Format:
    bits: int
    block: tuple[int, int]  # the outputs and inputs that share a scale; 0 for all
    block_bits: int  # of a scale and its zero point
    matrix_bytes: int = 0  # scales for the whole matrix and for its input
    input_bytes: int = 0  # the index of each input's group

    def scale_bytes(self, outputs: int, inputs: int) -> int:
        sides = zip((outputs, inputs), self.block, strict=True)
        blocks = math.prod(-(-size // (side or size)) for size, side in sides)
        return blocks * self.block_bits // 8 + self.matrix_bytes + inputs * self.input_bytes


Rules = list[tuple[str, Format | None]]  # the first pattern that a matrix's name matches decides

_MXFP4, _EXPERTS = Format(4, (1, 32), 8), r"\.experts\."
_MODELOPT = {"NVFP4": Format(4, (1, 16), 8, 8), "FP8": Format(8, (0, 0), 32, 4)}
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
_ROUTERS = r"\.(gate|router|shared_expert_gate)$"


def format_name(settings: Table) -> str:
    return str(settings.get("quant_algo") or settings.get("quant_method") or "unnamed").upper()


def quantised_bytes(theirs: Foreign, settings: Table, number: int) -> Counter[str]:
    """`number` is the bytes of a parameter that is left as it is."""
    try:
        skipped = _any_of(name for key in _SKIP_LISTS for name in settings.get(key) or [])
        skipped += "" if settings.get("lm_head") else "|lm_head$|^(head|embed_out)$"
        every = [(f"{skipped}|{_ROUTERS}", None), *_rules(settings, number)]
        rules = [(re.compile(pattern), format) for pattern, format in every]
    except (AttributeError, LookupError, TypeError, ValueError, re.error):
        raise InputError(f"this kind of {format_name(settings)} is not one that we know") from None
    text_only = settings.get("quant_method") in ("awq", "gptq")  # they are calibrated on text
    parts = {
        name: part for name, part in theirs.parts.items() if not (text_only and part in TOWERS)
    }
    held = Counter(unquantised=number * theirs.sizes.total())
    for name, copies, outputs, inputs in foreign.stored_matrices(theirs.model, parts):
        found = (x for rule, x in rules if rule.search(name) or rule.search(f"model.{name}"))
        if format := next(found, None):
            held["unquantised"] -= copies * outputs * inputs * number
            held["quantised"] += copies * outputs * inputs * format.bits // 8
            held["scales"] += copies * format.scale_bytes(outputs, inputs)
    return held


def _rules(settings: Table, number: int) -> Rules:
    method, bits = settings.get("quant_method"), int(settings.get("bits", 4))
    if "quant_algo" in settings:
        layers = (settings.get("quantized_layers") or {"*": settings}).items()
        first = ((name, x) for name, x in layers if not re.search(r"experts\.[1-9]", name))
        return [(_any_of([name]), _MODELOPT[x["quant_algo"]]) for name, x in first]
    if method == "fp8":
        rows, columns = map(int, settings.get("weight_block_size") or (0, 0))
        has_fp4 = settings.get("expert_dtype") == "fp4"
        # Other checkpoints round their scales to powers of two too, but store them in float32.
        scale = 8 if has_fp4 and settings.get("scale_fmt") == "ue8m0" else 32
        fp8 = Format(8, (rows, columns), scale, 4 * (settings.get("activation_scheme") == "static"))
        return [(_EXPERTS, _MXFP4 if has_fp4 else fp8), ("", fp8)]
    if method == "mxfp4":
        return [(_EXPERTS, _MXFP4)]
    if method in ("awq", "gptq") and not settings.get("modules_in_block_to_quantize"):
        group = max(int(settings.get("group_size", 128)), 0)
        skipped = [x[2:] for x in settings.get("dynamic") or {} if x.startswith("-:")]
        if len(skipped) == len(settings.get("dynamic") or {}):  # the others change the format
            integers = Format(bits, (1, group), 16 + bits, input_bytes=4 * (method == "gptq"))
            return [*((f"^{x}", None) for x in skipped), ("", integers)]
    if method == "compressed-tensors" and not settings.get("sparsity_config"):
        groups = settings["config_groups"].values()
        return [(_any_of(x["targets"]), _compressed(x["weights"], number)) for x in groups]
    raise ValueError(method)


def _compressed(weights: Table, number: int) -> Format:
    bits, group = int(weights["num_bits"]), int(weights.get("group_size") or 0)
    if (bits, weights["type"]) == (4, "float"):
        return {16: _MODELOPT["NVFP4"], 32: _MXFP4}[group]
    rows, columns = weights.get("block_structure") or (weights["strategy"] != "tensor", group)
    zero_point = 0 if weights.get("symmetric", True) else bits
    return Format(bits, (int(rows), max(int(columns), 0)), 8 * number + zero_point)


def _any_of(names: Iterable[str]) -> str:
    """One pattern for modules' names, which may hold `*` or be regular expressions after `re:`."""

    def pattern(name: str) -> str:
        plain = re.escape("*" if name == "Linear" else name).replace(r"\*", ".*")
        return f"^(?:{name[3:]})" if name.startswith("re:") else rf"(?:^|\.){plain}(?:\.|$)"

    return "|".join(map(pattern, names)) or "$^"
