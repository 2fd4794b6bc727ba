"""The shape of every weight and of every step, worked out from the config alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.errors import InputError, require_at_least

Shape = tuple[int, ...]


def weight_shapes(config: TransformerConfig) -> dict[str, Shape]:
    """Every stored weight by name. A tied table appears once, under its first name."""
    d, shapes = config.d_model, {}
    for stack in config.stacks:
        for name, shape in _embedding_tables(config, stack).items():
            shapes[f"{stack}.embedding.{name}.weight"] = shape
        if config.embedding_norm:
            shapes |= _inside(f"{stack}.embedding.norm", _norm(d))
        for index in range(config.num_layers(stack)):
            layer = f"{stack}.layers.{index}"
            for sublayer in sublayers(config, stack):
                for name, linear in _linear_maps(config, sublayer).items():
                    shapes |= _inside(f"{layer}.{sublayer}.{name}", linear)
                shapes |= _inside(f"{layer}.{sublayer}_norm", _norm(d))
        if config.final_norm:
            shapes |= _inside(f"{stack}.norm", _norm(d))
    if config.has_decoder:
        shapes |= _inside("output", _linear(d, config.vocab_size("decoder"), config.output_bias))
        if config.tie_embeddings != "none":
            del shapes["output.weight"]
    if config.shares_token_table:
        del shapes["decoder.embedding.tokens.weight"]
    return shapes


def sublayers(config: TransformerConfig, stack: Stack) -> tuple[str, ...]:
    """The sublayers of each layer of a stack, in order."""
    if stack == "decoder" and config.has_encoder:
        return ("self_attention", "cross_attention", "feed_forward")
    return ("self_attention", "feed_forward")


def choose_lengths(
    config: TransformerConfig, src_len: int | None, tgt_len: int | None, *defaults: int
) -> tuple[int, int]:
    """The lengths that were asked for, which must fit; else the defaults, cut to fit."""
    require_at_least(1, src_len=src_len, tgt_len=tgt_len)
    for name, length in (("src_len", src_len), ("tgt_len", tgt_len)):
        if length is not None and length > config.max_len:
            raise InputError(f"{name} is {length}, but max_len is {config.max_len}")
    src_default, tgt_default = (min(default, config.max_len) for default in defaults)
    return src_len or src_default, tgt_len or tgt_default


@dataclass(frozen=True)
class Step:
    """One step of a forward pass, under its trace name."""

    name: str
    input: Shape
    output: Shape
    weights: dict[str, Shape] = field(default_factory=dict)
    weights_per_head: dict[str, Shape] = field(default_factory=dict)


def walk_shapes(
    config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int
) -> list[Step]:
    """The steps in the order computed. Layers are all alike, so layer 0 stands for its stack."""
    d, steps = config.d_model, []
    for stack in config.stacks:
        length = src_len if stack == "encoder" else tgt_len
        states = (batch_size, length, d)
        tables = _embedding_tables(config, stack)
        tables |= _inside("norm", _norm(d)) if config.embedding_norm else {}
        steps.append(Step(f"{stack}.embedding", (batch_size, length), states, tables))
        for sublayer in sublayers(config, stack):
            name = f"{stack}.layers.0.{sublayer}"
            if sublayer == "feed_forward":
                inner = [*_walk_feed_forward(config, name, states)]
            else:
                keys = src_len if sublayer == "cross_attention" else length
                inner = [*_walk_attention(config, name, batch_size, length, keys)]
            norm = Step(f"{name}_norm", states, states, _norm(d))
            steps += [norm, *inner] if config.norm_first else [*inner, norm]
        steps.append(Step(f"{stack}.layers.0", states, states))
        steps.append(Step(stack, states, states, _norm(d) if config.final_norm else {}))
    if not config.has_decoder:
        return [*steps, Step("output", states, states)]
    vocab = config.vocab_size("decoder")
    logits = (batch_size, tgt_len, vocab)
    return [*steps, Step("output", states, logits, _linear(d, vocab, config.output_bias))]


def _walk_attention(
    config: TransformerConfig, name: str, batch: int, queries: int, keys: int
) -> Iterator[Step]:
    d, heads, d_head = config.d_model, config.num_heads, config.d_head
    whole = _linear(d, d, config.attention_bias)
    per_head = _linear(d, d_head, config.attention_bias)
    for part, length in (("query", queries), ("key", keys), ("value", keys)):
        split = (batch, length, heads, d_head)
        yield Step(f"{name}.{part}", (batch, length, d), split, whole, per_head)
    weights, states = (batch, heads, queries, keys), (batch, queries, d)
    yield Step(f"{name}.weights", (batch, queries, heads, d_head), weights)
    yield Step(f"{name}.heads", weights, states)
    yield Step(name, states, states, whole)


def _walk_feed_forward(config: TransformerConfig, name: str, states: Shape) -> Iterator[Step]:
    maps, hidden = _linear_maps(config, "feed_forward"), (*states[:2], config.d_ff)
    yield Step(f"{name}.hidden", states, hidden, maps["hidden"])
    yield Step(f"{name}.activation", hidden, hidden)
    yield Step(name, hidden, states, maps["output"])


def _embedding_tables(config: TransformerConfig, stack: Stack) -> dict[str, Shape]:
    rows = {"tokens": config.vocab_size(stack)}
    if config.positions == "learned":
        rows["positions"] = config.position_offset + config.max_len
    if config.type_vocab_size and stack == "encoder":
        rows["types"] = config.type_vocab_size
    return {name: (count, config.d_model) for name, count in rows.items()}


def _linear_maps(config: TransformerConfig, sublayer: str) -> dict[str, dict[str, Shape]]:
    d = config.d_model
    if sublayer == "feed_forward":
        bias = config.feed_forward_bias
        return {"hidden": _linear(d, config.d_ff, bias), "output": _linear(config.d_ff, d, bias)}
    return dict.fromkeys(("query", "key", "value", "output"), _linear(d, d, config.attention_bias))


def _linear(d_in: int, d_out: int, bias: bool) -> dict[str, Shape]:
    return {"weight": (d_in, d_out), "bias": (d_out,)} if bias else {"weight": (d_in, d_out)}


def _norm(width: int) -> dict[str, Shape]:
    return {"weight": (width,), "bias": (width,)}


def _inside(path: str, shapes: dict[str, Shape]) -> dict[str, Shape]:
    return {f"{path}.{name}": shape for name, shape in shapes.items()}
