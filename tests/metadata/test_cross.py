"""A request's decoder and its encoder live in two caches, under one id."""

import pytest

from attnmux import CacheType, InvalidInputError
from tests.helpers import make_cache, make_metadata


class Pair:
    """Request "a" has 2 decoder tokens and 5 encoder keys."""

    def __init__(self):
        self.decoder, self.encoder = make_cache(), make_cache(cache_type=CacheType.CROSS)
        self.metadata = make_metadata(self.decoder, cross=make_metadata(self.encoder))
        self.step(["a"], [2], [5])

    def step(self, ids, lens, keys=None):
        """Returns the encoder keys that each row found in the cache."""
        with self.metadata.step(ids, lens, seq_lens_kv=keys):
            return list(self.metadata.cross.kv_cache_params.num_cached_tokens_per_seq)


@pytest.mark.parametrize("keys", [None, [3]])
@pytest.mark.parametrize("created_by", ["step", "admit", "fork"])
def test_a_new_request_cannot_inherit_an_old_ones_encoder(created_by, keys):
    pair = Pair()
    pair.step(["other"], [1], [1])
    pair.decoder.free("a")
    if created_by == "admit":
        pair.decoder.admit("a", [1, 2])
    elif created_by == "fork":
        pair.decoder.fork("other", "a")
    with pytest.raises(InvalidInputError, match=r"'a'.*cross"):
        pair.step(["a"], [1], keys)
    assert pair.encoder.num_tokens("a") == 5
    pair.encoder.free("a")
    assert pair.step(["a"], [1], [3]) == [0]


def test_the_cross_cache_may_be_filled_first():
    pair = Pair()
    for cache in pair.decoder, pair.encoder:
        cache.free("a")
    with pair.metadata.cross.step(["a"], [0], seq_lens_kv=[4]):
        pass
    pair.step(["b"], [0], [3])
    assert pair.step(["a", "b"], [1, 1]) == [4, 3]


def test_forks_reorders_and_rewinds_keep_their_encoders():
    pair = Pair()
    pair.encoder.fork("a", "shares the encoder")
    for cache in pair.decoder, pair.encoder:
        cache.fork("a", "beam")
    assert pair.step(["a", "beam", "shares the encoder", "b"], [1] * 4, [0, 0, 0, 2]) == [5, 5, 5, 0]
    pair.decoder.reorder(["a", "beam"], [1, 0])
    for cache in pair.decoder, pair.encoder:
        cache.reorder(["a", "b"], [1, 0])
    pair.decoder.rewind("beam", 3)
    assert pair.step(["a", "beam", "b"], [1, 1, 1]) == [2, 5, 5]
