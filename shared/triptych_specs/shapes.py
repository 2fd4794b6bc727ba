"""The shape of every weight and of every step, worked out from the config alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.errors import InputError, require_at_least
from triptych_specs.layers import (
    LinearMap,
    Norm,
    Sublayer,
    describe_layers,
    describe_norm,
    layer_groups,
    widths,
)

Shape = tuple[int, ...]


def weight_shapes(config: TransformerConfig) -> dict[str, Shape]:
    """Every stored weight by name. A shared table appears once, under its first name."""
    width, shapes = widths(config), {}
    for stack in config.stacks:
        for name, shape in _embedding_tables(config, stack).items():
            shapes[f"{stack}.embedding.{name}.weight"] = shape
        if config.embedding_norm:
            shapes |= _inside(f"{stack}.embedding.norm", _outer_norm(config))
        for index, layer in enumerate(describe_layers(config, stack)):
            for sublayer in layer.sublayers:
                inner = _sublayer_shapes(config, sublayer, width)
                shapes |= _inside(f"{stack}.layers.{index}", inner)
            if index == 0:
                shapes |= _inside(f"{stack}.layers.0.self_attention.kernel", _relative_bias(config))
        if config.final_norm:
            shapes |= _inside(f"{stack}.norm", _outer_norm(config))
    if config.has_decoder:
        shapes |= _inside("output", _output_layer(config))
        if config.ties_output:
            del shapes["output.weight"]
    if config.shares_token_table:
        del shapes["decoder.embedding.tokens.weight"]
    return shapes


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
    """The steps in the order computed. Of layers shaped alike, the first stands for all."""
    steps = []
    for stack in config.stacks:
        length = src_len if stack == "encoder" else tgt_len
        states = (batch_size, length, config.d_model)
        tables = _embedding_tables(config, stack)
        tables |= _inside("norm", _outer_norm(config)) if config.embedding_norm else {}
        steps.append(Step(f"{stack}.embedding", (batch_size, length), states, tables))
        for group in layer_groups(config, stack, by_weights=True):
            layer = f"{stack}.layers.{group.first}"
            for sublayer in group.layer.sublayers:
                keys = src_len if sublayer.name == "cross_attention" else length
                steps += _walk_sublayer(config, layer, sublayer, states, keys)
            steps.append(Step(layer, states, states))
        steps.append(Step(stack, states, states, _outer_norm(config) if config.final_norm else {}))
    if not config.has_decoder:
        return [*steps, Step("output", states, states)]
    logits = (batch_size, tgt_len, config.vocab_size("decoder"))
    return [*steps, Step("output", states, logits, _output_layer(config))]


def _walk_sublayer(
    config: TransformerConfig, layer: str, sublayer: Sublayer, states: Shape, keys: int
) -> list[Step]:
    name, width = f"{layer}.{sublayer.name}", widths(config)
    if sublayer.name == "feed_forward":
        inner = [*_walk_feed_forward(config, name, sublayer, states)]
    else:
        inner = [*_walk_attention(config, name, sublayer, states, keys)]
    norm, *after = (
        Step(f"{layer}.{norm.name}", states, states, _norm(norm, width))
        for norm in sublayer.norms
        if norm.width == "d"
    )
    return [norm, *inner, *after] if config.norm_first else [*inner, norm]


def _walk_attention(
    config: TransformerConfig, name: str, sublayer: Sublayer, states: Shape, keys: int
) -> Iterator[Step]:
    (batch, queries, d), d_head, width = states, config.d_head, widths(config)
    *projections, output = sublayer.maps
    for linear, length in zip(projections, (queries, keys, keys), strict=True):
        split = (batch, length, width[linear.d_out] // d_head, d_head)
        whole, per_head = _linear(linear, width), _affine(d, d_head, linear.bias)
        yield Step(f"{name}.{linear.name}", (batch, length, d), split, whole, per_head)
    weights, heads = (batch, config.num_heads, queries, keys), (batch, queries, width[output.d_in])
    table = _relative_bias(config) if sublayer.name == "self_attention" else {}
    yield Step(f"{name}.weights", (batch, queries, config.num_heads, d_head), weights, table)
    yield Step(f"{name}.heads", weights, heads)
    yield Step(name, heads, states, _linear(output, width))


def _walk_feed_forward(
    config: TransformerConfig, name: str, sublayer: Sublayer, states: Shape
) -> Iterator[Step]:
    width = widths(config)
    first, *rest = sublayer.maps
    hidden = (*states[:2], width[first.d_out])
    yield Step(f"{name}.{first.name}", states, hidden, _linear(first, width))
    if sublayer.expert_maps:  # each expert reads other tokens, so they share one step
        matrices: dict[str, Shape] = {
            x.name: (width["E"], width[x.d_in], width[x.d_out]) for x in sublayer.expert_maps
        }
        yield Step(name, states, states, matrices)
        return
    *gated, output = rest
    yield Step(f"{name}.activation", hidden, hidden)
    yield from (Step(f"{name}.{x.name}", states, hidden, _linear(x, width)) for x in gated)
    yield Step(name, hidden, states, _linear(output, width))


def _sublayer_shapes(
    config: TransformerConfig, sublayer: Sublayer, width: Mapping[str, int]
) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for linear in sublayer.maps:
        shapes |= _inside(f"{sublayer.name}.{linear.name}", _linear(linear, width))
    for expert in range(config.num_experts):
        for linear in sublayer.expert_maps:
            path = f"{sublayer.name}.experts.{expert}.{linear.name}"
            shapes |= _inside(path, _linear(linear, width))
    for norm in sublayer.norms:
        shapes |= _inside(norm.name, _norm(norm, width))
    return shapes


def _embedding_tables(config: TransformerConfig, stack: Stack) -> dict[str, Shape]:
    rows = {"tokens": config.vocab_size(stack)}
    if config.positions == "learned":
        rows["positions"] = config.position_offset + config.max_len
    if config.type_vocab_size and stack == "encoder":
        rows["types"] = config.type_vocab_size
    return {name: (count, config.d_model) for name, count in rows.items()}


def _relative_bias(config: TransformerConfig) -> dict[str, Shape]:
    """One table, which all the layers of a stack share."""
    if config.positions != "relative":
        return {}
    return {"relative_bias.weight": (config.relative_buckets, config.num_heads)}


def _output_layer(config: TransformerConfig) -> dict[str, Shape]:
    return _affine(config.d_model, config.vocab_size("decoder"), config.output_bias)


def _linear(linear: LinearMap, width: Mapping[str, int]) -> dict[str, Shape]:
    return _affine(width[linear.d_in], width[linear.d_out], linear.bias)


def _affine(d_in: int, d_out: int, bias: bool) -> dict[str, Shape]:
    return {"weight": (d_in, d_out), "bias": (d_out,)} if bias else {"weight": (d_in, d_out)}


def _norm(norm: Norm, width: Mapping[str, int]) -> dict[str, Shape]:
    return dict.fromkeys(("weight", "bias") if norm.bias else ("weight",), (width[norm.width],))


def _outer_norm(config: TransformerConfig) -> dict[str, Shape]:
    return _norm(describe_norm(config, "norm"), {"d": config.d_model})


def _inside(path: str, shapes: dict[str, Shape]) -> dict[str, Shape]:
    return {f"{path}.{name}": shape for name, shape in shapes.items()}
