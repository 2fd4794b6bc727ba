"""The peers for a forward pass, holding our weights."""

from functools import partial
from typing import TYPE_CHECKING, Any

from benchmarks.peers.positions import position_table
from triptych.benchmarking.compiling import torch_compiled
from triptych.benchmarking.contest import Contestant, Runner, Seat
from triptych.benchmarking.forward import Forward
from triptych.benchmarking.models import Stored
from triptych.models.checkpoints.families import family_of
from triptych_specs.config import TransformerConfig
from triptych_specs.shapes import weight_shapes

if TYPE_CHECKING:
    from transformers import MarianConfig, PreTrainedModel

# The paper's design at any size, with one table for source, target and output.
_PAPER = {
    *("src_vocab_size", "tgt_vocab_size", "d_model", "num_heads", "d_ff", "max_len", "dropout"),
    *("num_encoder_layers", "num_decoder_layers", "output_bias", "tie_embeddings=all"),
}


def build_stock(task: Forward, seat: Seat, compiled: bool = False) -> Runner:
    """PyTorch's fast path for inference has one kernel per encoder layer, and skips padding."""
    import torch

    from benchmarks.peers.stock_torch import StockTransformer

    attention = torch.backends.mha
    seat.for_life.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
    # The fused kernel is opaque to the compiler, which could then improve nothing.
    attention.set_fastpath_enabled(not compiled)
    weights = task.model.source().weights()
    model: Any = StockTransformer(task.model.config, weights).to(seat.device).eval()
    if compiled:
        model = torch_compiled(model, seat, freezing=True)  # so that it may prepack the weights
    arguments = dict(task.batch.arguments)
    if task.batch.src_padding is not None and task.batch.src_padding.any():
        arguments["src_padding"] = task.batch.src_padding
    return _runner(model, arguments, task, seat)


def build_marian(task: Forward, seat: Seat) -> Runner:
    """Marian is the paper's model in transformers, but for the order of its sinusoids."""
    import torch
    from transformers import MarianMTModel

    config, weights = task.model.config, task.model.source().weights()
    model = MarianMTModel(_marian_config(config)).eval().requires_grad_(False)
    family, state = family_of(model.config.to_dict()), model.model.state_dict()
    for name, weight in weights.items():
        location = family.locate(name, config, weight_shapes(config))
        state[location.names[0]].copy_(torch.tensor(weight.T if location.transposed else weight))
    for stack in config.stacks:
        state[f"{stack}.embed_positions.weight"].copy_(torch.tensor(position_table(config)))
    model.to(seat.device)

    arguments = {"input_ids": task.batch.arguments["src"]}
    if task.batch.src_padding is not None and task.batch.src_padding.any():
        arguments["attention_mask"] = ~task.batch.src_padding
    if not config.has_decoder:
        return _runner(lambda **inputs: model.model.encoder(**inputs)[0], arguments, task, seat)
    arguments["decoder_input_ids"] = task.batch.arguments["tgt"]
    return _runner(lambda **inputs: model(**inputs, use_cache=False)[0], arguments, task, seat)


def build_exported(task: Forward, seat: Seat) -> Runner:
    model, arguments = load_exported(task.model, seat), {"input_ids": task.batch.arguments["tgt"]}
    return _runner(lambda **inputs: model(**inputs, use_cache=False).logits, arguments, task, seat)


def load_exported(model: Stored, seat: Seat) -> "PreTrainedModel":
    """A decoder's folder as transformers runs it by default, in float32."""
    from transformers import AutoModelForCausalLM

    loaded: Any = AutoModelForCausalLM.from_pretrained(model.location, dtype="float32")
    return loaded.to(seat.device)


def _marian_config(config: TransformerConfig) -> "MarianConfig":
    from transformers import MarianConfig

    return MarianConfig(
        vocab_size=config.src_vocab_size,
        d_model=config.d_model,
        encoder_layers=config.num_encoder_layers,
        decoder_layers=config.num_decoder_layers,
        encoder_attention_heads=config.num_heads,
        decoder_attention_heads=config.num_heads,
        encoder_ffn_dim=config.d_ff,
        decoder_ffn_dim=config.d_ff,
        max_position_embeddings=config.max_len,
        activation_function=config.activation,
        scale_embedding=config.scale_embeddings,
        pad_token_id=config.src_pad_id,
        decoder_start_token_id=config.src_pad_id,
        attn_implementation="sdpa",
    )


def _runner(model: Any, arguments: dict[str, Any], task: Forward, seat: Seat) -> Runner:
    import torch

    backend = seat.backend("torch")
    inputs = backend.arrays(arguments)
    call = torch.inference_mode()(lambda: seat.finished(model(**inputs)))
    return Runner(call, lambda output: task.real(backend.numpy(output)))


_peer = partial(Contestant, kind="peer", imports=("torch",), supports=_PAPER)
NN_FUSED = _peer("nn-fused", "nn.Transformer", build=build_stock)
NN_COMPILED = _peer(
    "nn-compiled", "nn.Transformer, compiled", build=partial(build_stock, compiled=True)
)
_transformers = partial(_peer, "transformers", "transformers", imports=("torch", "transformers"))
MARIAN, EXPORTED = (
    _transformers(build=build_marian),
    _transformers(build=build_exported, supports=None),
)
