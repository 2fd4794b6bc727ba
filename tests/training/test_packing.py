import itertools

import numpy as np
import pytest

from triptych.training.packing import Packer, Position

START = 1


def make_packer(count=300, longest=30, batch_tokens=400):
    """Pair n consists of the token n + 2 alone, so that it can be recognised."""
    random = np.random.default_rng(0)
    lengths = np.clip(random.normal(longest / 2, longest / 6, count), 1, longest - 2).astype(int)
    sources = [[n + 2] * length for n, length in enumerate(lengths)]
    targets = [[n + 2] * (length + n % 3) for n, length in enumerate(lengths)]
    return Packer(sources, targets, batch_tokens, START), sources, targets


def pairs_in(batch):
    for row, numbers in enumerate(batch.tgt.sentences):
        for number in range(1, numbers.max() + 1):
            source = batch.src.ids[row][batch.src.sentences[row] == number]
            yield source.tolist(), batch.labels[row][numbers == number].tolist()


def epoch(packer, number, seed=0):
    stream = packer.shuffled(seed, Position(epoch=number))
    return [batch for batch, _ in itertools.takewhile(lambda x: x[1].epoch == number, stream)]


@pytest.mark.parametrize("sizes", [(300, 30, 400), (1, 9, 400), (40, 100, 1), (1500, 4, 64)])
def test_an_epoch_holds_every_pair_once_and_in_one_shape(sizes):
    packer, sources, targets = make_packer(*sizes)
    for batches in (epoch(packer, 0), list(packer.in_order())):
        found = [pair for batch in batches for pair in pairs_in(batch)]
        assert sorted(found) == sorted(zip(sources, targets, strict=True))
        assert len({(batch.src.ids.shape, batch.tgt.ids.shape) for batch in batches}) == 1


def test_batches_keep_to_the_token_count_and_hold_little_padding():
    batches = epoch(make_packer(count=2000)[0], 0)
    assert all(batch.labels.size <= 400 for batch in batches)
    room = sum(batch.src.ids.size + batch.tgt.ids.size for batch in batches)
    assert sum(batch.num_tokens for batch in batches) / room > 0.9


def test_the_decoder_reads_each_target_shifted_right_and_from_position_zero():
    batch = next(Packer([[5], [6]], [[7, 8, 2], [9, 2]], 8, START).in_order())
    real = batch.tgt.sentences > 0
    assert batch.tgt.ids[real].tolist() == [START, 7, 8, START, 9]
    assert batch.labels[real].tolist() == [7, 8, 2, 9, 2]
    assert batch.tgt.positions[real].tolist() == [0, 1, 2, 0, 1]


def test_the_order_changes_with_the_epoch_and_the_seed():
    packer = make_packer()[0]
    firsts = [epoch(packer, number, seed)[0] for number, seed in [(0, 0), (1, 0), (0, 1), (0, 0)]]
    assert len({batch.labels.tobytes() for batch in firsts}) == 3


def test_from_any_position_the_same_batches_follow():
    packer = make_packer(count=60)[0]
    stream = list(itertools.islice(packer.shuffled(0, Position()), 10))
    assert stream[-1][1].epoch > 1
    for (_, position), (expected, _) in itertools.pairwise(stream):
        assert np.array_equal(next(packer.shuffled(0, position))[0].labels, expected.labels)
