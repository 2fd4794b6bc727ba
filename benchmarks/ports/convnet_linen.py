"""A small residual convolutional network in Linen, with its channels last."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x: Any) -> Any:
        h = nn.Conv(8, (3, 3), padding=1, name="conv")(x)
        h = nn.GroupNorm(2, epsilon=1e-5, name="norm")(h)
        h = nn.leaky_relu(h, 0.2)
        return x + h


class ConvNet(nn.Module):
    @nn.compact
    def __call__(self, images: Any) -> Any:
        x = images.transpose(0, 2, 3, 1)
        x = nn.Conv(8, (3, 3), strides=2, padding=1, name="stem")(x.astype(self.dtype))
        x = nn.BatchNorm(use_running_average=True, epsilon=1e-5, name="norm")(x)
        x = nn.relu(x)
        x = nn.remat(Residual)(name="residual")(x)
        x = nn.max_pool(x, (2, 2), strides=(2, 2))
        x = x.transpose(0, 3, 1, 2).reshape(len(x), -1)
        x = nn.Dense(10, name="head")(x)
        return nn.log_softmax(x, axis=-1)

    @property
    def dtype(self) -> Any:
        return self.variables["params"]["stem"]["kernel"].dtype


def build(weights: dict[str, Any], dtype: str = "float32") -> nn.Module:
    def conv(name: str) -> dict[str, Any]:
        kernel = weights[f"{name}.weight"].transpose(2, 3, 1, 0)
        return {"kernel": kernel, "bias": weights[f"{name}.bias"]}

    def norm(name: str) -> dict[str, Any]:
        return {"scale": weights[f"{name}.weight"], "bias": weights[f"{name}.bias"]}

    params = {
        "stem": conv("stem"),
        "norm": norm("stem_norm"),
        "residual": {"conv": conv("conv"), "norm": norm("norm")},
        "head": {"kernel": weights["head.weight"].T, "bias": weights["head.bias"]},
    }
    statistics = {
        "mean": weights["stem_norm.running_mean"],
        "var": weights["stem_norm.running_var"],
    }
    variables = {"params": params, "batch_stats": {"norm": statistics}}
    return ConvNet().bind(jax.tree.map(lambda array: jnp.asarray(array, dtype), variables))
