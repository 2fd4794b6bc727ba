"""Training a translation model or a language model, in PyTorch or Flax. See docs/training.md."""

from triptych.training.run import train

__all__ = ["train"]
