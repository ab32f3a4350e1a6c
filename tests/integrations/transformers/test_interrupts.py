"""An encoder-decoder keeps each request in two caches. An interrupt must leave it in both or in neither."""

from contextlib import suppress
from itertools import count

import pytest

from attnmux.integrations.transformers import PagedModel
from tests.integrations.transformers.models import random_tokens, tiny
from tests.kvcache.interrupts import Interrupt, interrupt_after

pytestmark = pytest.mark.usefixtures("torch_modes_restored")


@pytest.mark.parametrize("call", ["fork", "free"])
def test_an_interrupted_call_keeps_the_two_caches_alike(call):
    with PagedModel(tiny("t5"), max_tokens=64, tokens_per_block=4) as paged:
        paged.encode({"parent": random_tokens(5)})
        for num_lines in count(0, 3):
            if call == "free":
                paged.fork("parent", "child")
            with suppress(Interrupt), interrupt_after(num_lines):
                if call == "fork":
                    paged.fork("parent", "child")
                else:
                    paged.free("child")
                break
            assert ("child" in paged.cache) == ("child" in paged.cross_cache)
            if "child" in paged.cache:
                paged.free("child")
        assert num_lines > 30
