"""Random weights for someone else's model, at scales at which each of its parts matters."""

import math
import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from triptych.models.foreign import PreTrainedModel

# A cap or a clamp does nothing to small values. With such a setting, these tensors get a gain.
_GAINS = {
    "attn_logit_softcapping": {r"\.[qk]_proj\.": 1.7},
    "swiglu_limit": {r"gate_proj|up_proj": 4.0, r"down_proj": 0.1},
    "clip_qkv": {r"\.v_proj\.": 4.0},
}


def randomize(model: "PreTrainedModel", seed: int) -> None:
    import torch

    random, settings = torch.Generator().manual_seed(int(seed)), model.config.get_text_config()
    gains = {k: x for key in _GAINS if vars(settings).get(key) for k, x in _GAINS[key].items()}
    modules = dict(model.named_modules())
    tables = {id(x.weight) for x in modules.values() if isinstance(x, torch.nn.Embedding)}
    stored = {id(x): (name, x) for name, x in model.state_dict(keep_vars=True).items()}
    for name, tensor in stored.values():
        noise, shape = torch.randn(tensor.shape, generator=random), tensor.shape
        if name.endswith("tid2eid"):  # the experts of each token id
            scores = torch.rand(shape[0], settings.num_local_experts, generator=random)
            noise = scores.topk(shape[1]).indices
        elif not tensor.is_floating_point() or name.endswith("inv_freq"):
            continue
        elif name.endswith("A_log"):  # so that a recurrence remembers for some tokens
            noise = 0.5 * noise - 2
        elif name.endswith("dt_bias"):
            noise = 0.5 * noise
        elif (sum(size > 1 for size in shape) <= 1 and len(shape) != 2) or not tensor.requires_grad:
            if sum(size > 1 for size in shape) > 1:  # a table of sinusoids, or a mask
                continue
            noise = tensor.detach().nan_to_num() + 0.1 * noise  # around a gain of 0 or of 1
        elif id(tensor) in tables:  # small rows let a norm's epsilon show
            noise *= 0.5 * 100 ** -(torch.rand(shape[0], 1, generator=random) ** 2)
        else:
            is_convolution = "Conv" in type(modules[name.rpartition(".")[0]]).__name__
            # A matrix may be stored either way round.
            inputs = tensor[0].numel() if is_convolution else math.sqrt(shape[-2] * shape[-1])
            noise *= math.prod(x for k, x in gains.items() if re.search(k, name)) / inputs**0.5
        tensor.detach().copy_(noise)
    for module in modules.values():
        _temper(module)


def _temper(attention: "torch.nn.Module") -> None:
    """Scores that are too flat hide the positions, and too steep ones amplify rounding."""
    scale, size = (getattr(attention, key, None) for key in ("scaling", "head_dim"))
    last = getattr(attention, "q_norm", None) or getattr(attention, "q_proj", None)
    weight = getattr(last, "weight", None)
    if isinstance(scale, float) and isinstance(size, int) and weight is not None:
        is_less_one = weight.ndim == 1 and weight.mean() < 0.5
        weight.detach().add_(int(is_less_one)).div_(scale * size**0.5).sub_(int(is_less_one))
