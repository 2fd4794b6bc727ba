"""The state of a model that transformers built, from the cache that it makes without storage."""

from collections import defaultdict
from collections.abc import Iterator

import torch

from triptych.models import foreign
from triptych.models.costs.state import Array, States
from triptych_specs.errors import InputError

_FEW, _MANY = 3, 3 * 2**10  # tokens: a recurrence is slow to run, but compression shows only late
_OF_A_FIXED_SIZE = ("conv_states", "recurrent_states", "compression_tails")


@foreign.attempt("run")
def states_in_cache(model: "foreign.PreTrainedModel", tokens: int = _FEW) -> States:
    """Every array of the cache must be understood, or else the state is unknown."""
    if not model.can_generate():
        return States()
    if model.main_input_name != "input_ids":
        raise InputError(f"it depends on the size of the model's {model.main_input_name}")
    if "compressed" in str(vars(model.config.get_text_config()).get("layer_types")):
        tokens = _MANY
    latents = {(1, vars(module).get("kv_lora_rank")) for module in model.modules()}
    states = States()
    for is_cross, layer in foreign.cache_layers(model, tokens):
        most = layer.sliding_window - 1 if getattr(layer, "is_sliding", False) else None
        kinds: dict[str, list[Array]] = defaultdict(list)
        for name, x in _tensors(layer):
            least = 4 * (x.dtype == torch.float32)
            if name in _OF_A_FIXED_SIZE:
                kind = "compressed" if name == "compression_tails" else "recurrent"
                kinds[kind].append(Array(x.numel(), 1, least_bytes=least))
            elif name in ("keys", "values") and x.shape[-2] == min(tokens, most or tokens):
                is_latent = layer.keys.shape[1::2] in latents
                kind = "latent" if is_latent else "windowed" if most else "full"
                array = Array(x.numel() // x.shape[-2], most, least_bytes=least)
                kinds["source" if is_cross else kind].append(array)
            elif name == "compressed_states" and x.shape[1] < tokens < _MANY:
                return states_in_cache(model, _MANY)
            elif name == "compressed_states" and tokens % x.shape[1] == 0:
                array = Array(x.numel() // x.shape[1], None, tokens // x.shape[1], least)
                kinds["compressed"].append(array)
            else:
                raise InputError(f"it is not clear how the {name} in transformers' cache grow")
        if not kinds:
            raise InputError("transformers' cache does not hold the state of every layer")
        states.update((kind, tuple(arrays)) for kind, arrays in kinds.items())
    return states


def _tensors(layer: object) -> Iterator[tuple[str, torch.Tensor]]:
    for name, held in vars(layer).items():
        every = held.values() if isinstance(held, dict) else held if type(held) is list else [held]
        yield from ((name, x) for x in every if torch.is_tensor(x) and x.ndim and x.numel())
