"""Ports for `check`: a right one, one that makes a choice, and one beyond explaining."""

import impl_numpy


def right(config, weights, src, tgt):
    return impl_numpy.Transformer.from_weights(config, weights)(src, tgt)


def with_gelu(config, weights, src, tgt):
    model = impl_numpy.Transformer.from_weights(config.replace(activation="gelu"), weights)
    return model.trace(src, tgt)


def squared(config, weights, src, tgt):
    return right(config, weights, src, tgt) ** 2
