"""The models that the ports are ports of, with every weight random, and their inputs."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

_SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}


class ConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem, self.stem_norm = nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.BatchNorm2d(8)
        self.conv, self.norm = nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8)
        self.head = nn.Linear(8 * 3 * 3, 10)

    def forward(self, images: Tensor) -> Tensor:
        x = F.relu(self.stem_norm(self.stem(images)), inplace=True)
        x = x + F.leaky_relu(self.norm(self.conv(x)), 0.2)
        return self.head(F.max_pool2d(x, 2).flatten(1)).log_softmax(-1)


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(50, 16)
        self.lstm = nn.LSTM(16, 12, batch_first=True, bidirectional=True)
        self.head = nn.Linear(24, 7)

    def forward(self, ids: Tensor) -> Tensor:
        states, _ = self.lstm(self.table(ids))
        return self.head(states)


def _from_transformers(model: str, config: str, **fields: Any) -> Callable[[], nn.Module]:
    def make() -> nn.Module:
        import transformers

        return getattr(transformers, model)(getattr(transformers, config)(**fields))

    return make


_MAKERS: dict[str, Callable[[], nn.Module]] = {
    "llama": _from_transformers(
        "LlamaForCausalLM",
        "LlamaConfig",
        **_SIZES,
        num_hidden_layers=3,
        num_key_value_heads=2,
        rms_norm_eps=1e-5,
    ),
    "experts": _from_transformers(
        "MixtralForCausalLM",
        "MixtralConfig",
        **_SIZES,
        num_hidden_layers=2,
        num_key_value_heads=4,
        num_local_experts=4,
        experts_implementation="eager",
    ),
    "grouped": _from_transformers(
        "MixtralForCausalLM",
        "MixtralConfig",
        **_SIZES,
        num_hidden_layers=2,
        num_key_value_heads=2,
        num_local_experts=4,
        experts_implementation="eager",
    ),
    "gpt2": _from_transformers(
        "GPT2LMHeadModel",
        "GPT2Config",
        vocab_size=50,
        n_embd=32,
        n_head=4,
        n_layer=2,
        n_positions=16,
        bos_token_id=0,
        eos_token_id=0,
    ),
    "bert": _from_transformers(
        "BertModel",
        "BertConfig",
        **_SIZES,
        num_hidden_layers=2,
        max_position_embeddings=16,
        pad_token_id=None,
    ),
    "convnet": ConvNet,
    "lstm": Tagger,
}


def original(name: str, seed: int = 0) -> tuple[nn.Module, dict[str, Any], tuple[Any, ...]]:
    """The model, a copy of its weights, and inputs for it."""
    random = np.random.default_rng(seed)
    with torch.random.fork_rng(devices=[]):
        model = _MAKERS[name]().eval()
    for path, tensor in model.state_dict().items():
        noise = torch.tensor(random.standard_normal(tensor.shape))
        if tensor.ndim > 1:
            tensor.copy_(noise * 0.2)
        elif tensor.ndim:
            tensor.copy_(noise * 0.2 + ("bias" not in path and "mean" not in path))
    weights = {path: tensor.numpy().copy() for path, tensor in model.state_dict().items()}
    ids = random.integers(1, 50, (2, 9))
    visible = (np.arange(9) < np.array([[9], [6]])).astype(int)
    inputs = {
        "convnet": (random.standard_normal((2, 3, 12, 12), np.float32),),
        "bert": (ids * visible, visible),
    }
    return model, weights, inputs.get(name, (ids,))
