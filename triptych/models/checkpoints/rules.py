"""The rules that several families share, but for those of rotary positions."""

from collections.abc import Callable, Iterable, Mapping

from triptych.models.checkpoints.equivalence import Fields, spelled_out
from triptych.models.checkpoints.family import Rule, unsupported
from triptych.system.config_files import Table
from triptych_specs.config import Activation, TransformerConfig
from triptych_specs.errors import InputError

_DEEPEST = 2000  # beyond the longest pattern that the config takes, so that it still refuses
_ACTIVATIONS: dict[str, Activation] = {
    "relu": "relu",
    **dict.fromkeys(["gelu", "gelu_python"], "gelu"),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate"], "gelu_tanh"),
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_python_tanh"], "gelu_tanh"),
    **dict.fromkeys(["silu", "swish"], "silu"),
}

TIED = Rule(
    lambda table: {"tie_embeddings": "decoder" if table["tie_word_embeddings"] else "none"},
    lambda config: {"tie_word_embeddings": config.ties_output},
)
# One key stands for the biases of all four of attention's maps.
ATTENTION_BIAS = Rule(
    lambda table: {"attention_bias": table["attention_bias"]},
    lambda config: {"attention_bias": config.attention_bias or config.biases_attention_output},
)


def activation_in(key: str) -> Rule:
    return Rule(
        lambda table: {"activation": activation(table[key])},
        lambda config: {key: activation_name(config)},
    )


def activation(name: object) -> Activation:
    """Our name for one of transformers' activations."""
    if str(name) not in _ACTIVATIONS:
        raise InputError(f"the activation {name!r} is not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[str(name)]


def activation_name(config: TransformerConfig) -> str:
    """transformers' name for our activation."""
    return "gelu_pytorch_tanh" if config.activation == "gelu_tanh" else config.activation


def windows(by_default: Callable[[Table, int], bool], switch: str | None = None) -> Rule:
    """A window in the layers that `layer_types` names or, without that, in those of the family.

    `switch` is a key without which no layer has one.
    """
    letters = {"sliding_attention": "w", "full_attention": "f", "attention": "f"}

    def read(table: Table) -> Fields:
        window = None if switch and not table[switch] else table["sliding_window"]
        pattern = layer_types(table, letters, lambda i: "fw"[bool(window) and by_default(table, i)])
        return {"window": window, "window_pattern": pattern} if window and "w" in pattern else {}

    def write(config: TransformerConfig) -> Table:
        pattern = spelled_out(config)["window_pattern"]
        return ({switch: config.window is not None} if switch else {}) | {
            "sliding_window": config.window or config.max_len,  # some need one that no layer has
            "layer_types": ["sliding_attention" if x == "w" else "full_attention" for x in pattern],
        }

    return Rule(read, write)


def layer_types(table: Table, letters: Mapping[str, str], by_default: Callable[[int], str]) -> str:
    """The pattern that `layer_types` spells out, or else that of each layer's index."""
    types = table.get("layer_types")
    if types is None:
        return pattern_of(table, by_default)
    if len(types) != table["num_hidden_layers"] or not set(types) <= letters.keys():
        raise unsupported("layer_types", [kind for kind in types if kind not in letters] or types)
    return shortest_repeat(letters[kind] for kind in types)


def pattern_of(table: Table, letter: Callable[[int], str]) -> str:
    return shortest_repeat(map(letter, range(min(table["num_hidden_layers"], _DEEPEST))))


def shortest_repeat(letters: Iterable[str]) -> str:
    """The shortest pattern that gives these letters when it is repeated."""
    whole = "".join(letters)
    return next((whole[:n] for n in range(1, len(whole)) if whole.startswith(whole[n:])), whole)
