"""The training step, measured on a small model with the same options.

Gradients take about ten times a model's memory, which a page should not ask for.
"""

from dataclasses import dataclass

from triptych.models.running.batches import random_batch
from triptych.system.terminal import Progress
from triptych.verify.compare.training_result import GradientComparison, Lockstep
from triptych_specs.config import TransformerConfig
from triptych_specs.weights import init_weights

_STEPS, _LEARNING_RATE = 4, 1e-2
_BATCH_SIZE, _SRC_LEN, _TGT_LEN = 2, 7, 6


@dataclass(frozen=True)
class Trained:
    config: TransformerConfig
    gradients: GradientComparison
    steps: Lockstep


def train_miniature(
    config: TransformerConfig, seed: int, device: str, progress: Progress
) -> Trained:
    # Imported here, because training brings a tokenizer library and sacrebleu with it.
    from triptych.verify.compare.gradients import compare_gradients
    from triptych.verify.compare.lockstep import run_in_lockstep

    small = miniature_of(config)
    batch = random_batch(small, _BATCH_SIZE, _SRC_LEN, _TGT_LEN, seed)
    problem = small, init_weights(small, seed, "float64"), batch
    return Trained(
        small,
        compare_gradients(*problem, "float64", seed, device, progress),
        run_in_lockstep(*problem, _STEPS, _LEARNING_RATE, seed, device, progress),
    )


def miniature_of(config: TransformerConfig) -> TransformerConfig:
    """One layer in each stack, with any window or experts. A head keeps its size, for rotation."""
    return config.replace(
        num_encoder_layers=int(config.has_encoder),
        num_decoder_layers=int(config.has_decoder),
        src_vocab_size=32,
        tgt_vocab_size=32,
        src_pad_id=0,
        tgt_pad_id=0,
        max_len=16,
        d_model=2 * config.d_head,
        d_ff=32,
        num_heads=2,
        num_kv_heads=1 if config.kv_heads < config.num_heads else None,
        window=3 if config.window and "w" in config.window_pattern else None,
        window_pattern="w",
        num_experts=3 if config.num_experts and "e" in config.expert_pattern else 0,
        experts_per_token=min(config.experts_per_token, 2),
        d_expert=None,
        expert_pattern="e",
    )
