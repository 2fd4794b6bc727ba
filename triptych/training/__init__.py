"""Training a translation model in PyTorch or Flax. See docs/training.md."""

from triptych.training.run import train

__all__ = ["train"]
