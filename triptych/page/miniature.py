"""The training step, measured on a small model with the same options.

Gradients take about ten times a model's memory, which a page should not ask for.
"""

from dataclasses import dataclass

from triptych.models.running.batches import random_batch
from triptych.system.terminal import Progress
from triptych.verify.compare.objective import Problem, without_head
from triptych.verify.compare.training_result import GradientComparison, Lockstep
from triptych_specs.config import TransformerConfig
from triptych_specs.layers import layer_groups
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
    problem = Problem(small, init_weights(small, seed, "float64"), batch, seed, device, progress)
    gradients = compare_gradients(problem, "float64")
    return Trained(small, gradients, run_in_lockstep(problem, _STEPS, _LEARNING_RATE))


def miniature_of(config: TransformerConfig) -> TransformerConfig:
    """One layer of each kind, and few and narrow parts. A head keeps its size, for rotation."""
    firsts = sorted({x.first for stack in config.stacks for x in layer_groups(config, stack)})
    patterns = {k: "".join(x[n % len(x)] for n in firsts) for k, x in config.patterns.items()}
    widths = {k: min(x, 32) for k, x in config if k.startswith("d_") and x and x != config.d_rotary}
    widths["d_model"] = 32
    heads, key_heads, *_ = config.delta_sizes
    return without_head(config).replace(
        **patterns,
        **widths,
        num_encoder_layers=len(firsts) * config.has_encoder,
        num_decoder_layers=len(firsts) * config.has_decoder,
        src_vocab_size=32,
        tgt_vocab_size=32,
        src_pad_id=0,
        tgt_pad_id=0,
        max_len=16,
        num_heads=2,
        head_size=config.d_head if config.is_modern else None,
        num_kv_heads=1 if config.kv_heads < config.num_heads else None,
        delta_heads=None,
        delta_key_heads=1 if key_heads < heads else None,
        window=config.window and 3,
        num_experts=config.num_experts and 4,
        experts_per_token=min(config.experts_per_token, 2),
        expert_groups=min(config.expert_groups, 2),
        groups_per_token=1,
    )
