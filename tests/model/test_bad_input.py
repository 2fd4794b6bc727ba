"""All three refuse bad input in the same words."""

import re

import numpy as np
import pytest

import impl_numpy
from tests.configs import VARIANTS
from tests.support import TINY
from triptych import InputError, init_weights

IDS = np.ones((3, 7), dtype=np.int32)

CALLS = [
    ({"src": IDS * 37}, "src[0, 0] is 37, outside 0 to 36 (src_vocab_size is 37)"),
    ({"tgt": -IDS}, "tgt[0, 0] is -1, outside 0 to 40 (tgt_vocab_size is 41)"),
    ({"src": IDS.astype(np.float32)}, "src must hold integer values, not float32"),
    ({"tgt": IDS > 0}, "tgt must hold integer values, not bool"),
    ({"src": IDS[0]}, "src has shape (7,), expected 2 axes: (batch, length)"),
    ({"tgt": IDS[:2]}, "batch sizes differ: src has 3 rows and tgt has 2"),
    ({"tgt": IDS[:, :0]}, "tgt is empty: its shape is (3, 0)"),
    ({"src": np.ones((3, 65), np.int32)}, "src has length 65, but max_len is 64"),
    ({"src_padding": IDS}, "src_padding must hold boolean values, not int32"),
    ({"tgt_padding": IDS[:, :2] > 0}, "tgt_padding has shape (3, 2), expected (3, 7)"),
    ({"tgt_positions": IDS * 64}, "tgt_positions[0, 0] is 64, outside 0 to 63 (max_len is 64)"),
    ({"src_types": IDS}, "src_types was given, but type_vocab_size is 0"),
]


def refused(message):
    return pytest.raises(InputError, match=re.escape(message))


@pytest.mark.parametrize("tuned", [False, True])
def test_bad_calls(backend, tuned):
    model = backend.build(TINY, init_weights(TINY))
    model = backend.module().optimize(model) if tuned else model
    ids = backend.array(IDS)
    for changes, message in CALLS:
        with refused(message):
            model(**backend.arrays({"src": IDS, "tgt": IDS, **changes}))
    with refused("src[0, 0] is 4294967301"):  # JAX would make this a 5
        model(np.full((3, 7), 2**32 + 5), ids)
    with refused("src must be an array, not list"):
        model([[1, 2]], ids)
    with refused("tgt is required"):
        model(ids)
    with refused("memory and src_mask are required"):
        model.decode(ids)


def test_arguments_for_a_stack_that_is_absent(backend):
    ids = backend.array(IDS)
    encoder, decoder = (
        backend.build(VARIANTS[name], init_weights(VARIANTS[name]))
        for name in ("encoder", "decoder")
    )
    with refused("tgt was given, but this model has no decoder"):
        encoder(ids, ids)
    with refused("src was given, but this model has no encoder: call it as model(tgt=...)"):
        decoder(ids)


def test_a_numpy_model_without_weights_says_so():
    with refused("from_weights"):
        impl_numpy.Transformer(TINY)(IDS, IDS)


def test_bad_weights(backend):
    good = init_weights(TINY)
    matrix = good["output.weight"]
    for weights, message in [
        ({k: v for k, v in good.items() if k != "output.bias"}, "missing weights: output.bias"),
        (good | {"pooler.weight": matrix}, "the config has no place for: pooler.weight"),
        (good | {"output.weight": matrix.T}, "output.weight has shape (41, 24), expected (24, 41)"),
        (good | {"output.weight": matrix.astype(int)}, "output.weight is int64"),
        (good | {"output.weight": matrix.astype(float)}, "the weights before it are float32"),
    ]:
        with refused(message):
            backend.build(TINY, weights)
