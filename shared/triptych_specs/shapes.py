"""The shape of every weight and of every step, worked out from the config alone."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

from triptych_specs.config import Stack, TransformerConfig
from triptych_specs.errors import InputError, require_at_least
from triptych_specs.layers import Layer, describe_layers, layer_groups
from triptych_specs.parts.description import Norm, Shape, Step, Stored
from triptych_specs.parts.ends import outer_weights, output_maps, tied_names


def stored_weights(config: TransformerConfig) -> dict[str, Stored]:
    """Every stored weight by name. A shared table appears once, under its first name."""
    outer, tied = outer_weights(config), tied_names(config)

    def outer_under(path: str) -> dict[str, Stored]:
        return {x.name: x for x in outer if x.name.startswith(f"{path}.") and x.name not in tied}

    weights: dict[str, Stored] = {}
    for stack in config.stacks:
        weights |= outer_under(f"{stack}.embedding")
        for index, layer in enumerate(describe_layers(config, stack)):
            path = f"{stack}.layers.{index}"
            weights |= {f"{path}.{name}": x for name, x in _numbered(layer.stored())}
            weights |= outer_under(path)
        weights |= outer_under(f"{stack}.norm")
    return weights | outer_under("output") | outer_under("head")


def weight_shapes(config: TransformerConfig) -> dict[str, Shape]:
    return {name: weight.shape for name, weight in stored_weights(config).items()}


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


def walk_shapes(
    config: TransformerConfig, batch_size: int, src_len: int, tgt_len: int
) -> list[Step]:
    """The steps in the order computed. Of layers shaped alike, the first stands for all."""
    steps, outer = [], outer_weights(config)
    for stack in config.stacks:
        length = src_len if stack == "encoder" else tgt_len
        states = (batch_size, length, config.d_model)
        steps.append(Step(f"{stack}.embedding", states[:2], states, _tables(outer, stack)))
        for group in layer_groups(config, stack, by_weights=True):
            path = f"{stack}.layers.{group.first}"
            for step in walk_layer(group.layer, batch_size, src_len, tgt_len):
                steps.append(replace(step, name=f"{path}.{step.name}"))
            steps.append(Step(path, states, states))
        steps.append(Step(stack, states, states, _under(f"{stack}.norm", outer)))
    rows = states[:1] if config.task_head == "sequence" else states[:2]
    width = [config.d_model, *(linear.d_out.size for linear in output_maps(config))][-1]
    return [
        *steps,
        Step("output", states, (*rows, width), _under("output", outer) | _under("head", outer)),
    ]


def walk_layer(layer: Layer, batch_size: int, src_len: int, tgt_len: int) -> Iterator[Step]:
    """One layer's steps, named relative to it."""
    states = (batch_size, src_len if layer.stack == "encoder" else tgt_len, layer.config.d_model)

    def through(norm: Norm) -> Step:
        return Step(norm.name, states, states, _under(norm.name, norm.stored()))

    for part in layer.sublayers:
        before, after = layer.norms_around(part)
        call = layer.call(part, batch_size, src_len, tgt_len)
        yield from map(through, before)
        yield from (replace(x, name=f"{part.name}.{x.name}".rstrip(".")) for x in part.steps(call))
        yield from map(through, after)


def _numbered(weights: Iterable[Stored]) -> Iterator[tuple[str, Stored]]:
    """Each copy's weights together, one copy after another."""
    for copies, members in groupby(weights, lambda weight: weight.copies):
        alike = list(members)
        for number in range(copies.size if copies else 1):
            yield from ((weight.name.format(number), weight) for weight in alike)


def _under(path: str, weights: Iterable[Stored]) -> dict[str, Shape]:
    prefix = f"{path}."
    return {x.name.removeprefix(prefix): x.shape for x in weights if x.name.startswith(prefix)}


def _tables(outer: Iterable[Stored], stack: Stack) -> dict[str, Shape]:
    shapes = _under(f"{stack}.embedding", outer).items()
    return {name if "norm" in name else name.removesuffix(".weight"): x for name, x in shapes}
