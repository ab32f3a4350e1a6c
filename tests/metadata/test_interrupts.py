"""After an interrupt anywhere in `step`, the step has happened or it has not, and everything can be used again."""

import gc
import itertools
import random
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch

import attnmux
from attnmux import CacheType, InvalidInputError
from attnmux.kvcache.transaction import Transaction
from tests.helpers import make_cache, make_metadata

pytestmark = [
    pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning"),
    pytest.mark.usefixtures("torch_modes_restored"),
]

LAYER = attnmux.VanillaAttention(0, 2, 8)


class Engine:
    """Request 0 has 6 tokens and shares its pages with 1. The step under test grows 0 and creates 2."""

    def __init__(self, kind):
        self.cache = make_cache(64, enable_block_reuse=True)
        self.encoder = make_cache(64, cache_type=CacheType.CROSS)
        self.metadata = make_metadata(self.cache, cross=make_metadata(self.encoder))
        with self.metadata.step([0], [6], seq_lens_kv=[3]):
            pass
        for cache in self.cache, self.encoder:
            cache.fork(0, 1)
        self.keys = [2, 5]
        if kind == "graph":
            self.metadata, self.keys = self.metadata.create_cuda_graph_metadata(2), [0, 0]
            LAYER(torch.zeros(2, 48), None, None, self.metadata)
        self.kind = kind
        self.before = self.lengths()

    def step(self):
        with self.metadata.step([0, 2], [1, 1], seq_lens_kv=self.keys):
            if self.kind == "failing":
                raise LookupError

    def lengths(self):
        return [cache.num_tokens(i) if i in cache else None for cache in (self.cache, self.encoder) for i in range(3)]

    def check(self):
        """Returns whether the step has happened."""
        after = [7, 6, 1, 3 + self.keys[0], 3, self.keys[1]]
        happened = self.lengths() == after
        assert happened or self.lengths() == self.before
        for metadata in self.metadata, self.metadata.cross:
            assert metadata.seq_lens is None
            metadata.seq_lens = None  # An open step would refuse this.
        if self.kind == "graph" and not happened:
            assert self.metadata.positions.tolist() == [0, 0]  # A replay would write nothing.
        self.cache.check_integrity()
        self.encoder.check_integrity()
        with self.metadata.step([1], [1]):
            pass
        for cache in self.cache, self.encoder:
            for request in [i for i in range(3) if i in cache]:
                cache.free(request)
            assert cache.stats().used_pages == 0
        return happened


def interrupt_at(count, action, package):
    """Raises on that call, line or return in the package or the `with` statement. Returns the exception."""
    events, folder = itertools.count(), str(Path(attnmux.__file__).parent / package)

    def trace(frame, event, _):
        if not (frame.f_code.co_filename.startswith(folder) or frame.f_code is Engine.step.__code__):
            return None
        if event != "exception" and next(events) == count:
            raise KeyboardInterrupt
        return trace

    def run():
        yield action()  # A generator has its own record of the error being handled, which tracing can leave set.

    previous = sys.gettrace()
    gc.disable()  # Nothing may wait for the collector, and no stray finalizer may take the interrupt.
    sys.settrace(trace)
    try:
        next(run())
    except KeyboardInterrupt as interrupt:
        return interrupt
    except LookupError:
        pass
    finally:
        sys.settrace(previous)
        gc.enable()
    return None


@pytest.mark.parametrize(
    ("kind", "package"),
    [("ordinary", "metadata"), ("graph", "metadata"), ("failing", "metadata"), ("ordinary", "kvcache")],
)
def test_an_interrupt_on_any_line(kind, package):
    outcomes = set()
    for count in itertools.count():
        engine = Engine(kind)
        interrupt = interrupt_at(count, engine.step, package)  # Its traceback keeps every frame alive.
        outcomes.add(engine.check())
        if interrupt is None:
            break
    assert count > 200
    assert outcomes == ({False} if kind == "failing" else {False, True})


def test_an_interrupt_while_a_step_that_found_no_pages_cleans_up():
    for count in itertools.count():
        metadata = make_metadata(make_cache(8))

        def step(metadata=metadata):
            with suppress(attnmux.OutOfPagesError), metadata.step([0], [99]):
                pass

        interrupt = interrupt_at(count, step, "metadata")
        with metadata.step([0], [1]):
            pass
        assert metadata.kv_cache_manager.num_tokens(0) == 1
        if interrupt is None:
            break
    assert count > 50


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_real_signals():
    armed = False

    def handler(*_):
        if armed:
            raise KeyboardInterrupt

    start = time.perf_counter()
    Engine("ordinary").step()
    longest, rng, interrupts = time.perf_counter() - start, random.Random(0), []
    previous = signal.signal(signal.SIGALRM, handler)
    gc.disable()
    try:
        while len(interrupts) < 300:
            engine = Engine("ordinary")
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, longest))
                start = time.perf_counter()
                engine.step()
                armed = False
                longest = time.perf_counter() - start
            except KeyboardInterrupt as interrupt:
                interrupts.append(interrupt)
            signal.setitimer(signal.ITIMER_REAL, 0)
            engine.check()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
        gc.enable()


def test_a_step_whose_every_clean_up_was_interrupted_ends_at_the_metadatas_next_use():
    engine = Engine("failing")
    with mock.patch.object(Transaction, "rollback", side_effect=TimeoutError), pytest.raises(TimeoutError):
        engine.step()
    assert 2 in engine.cache
    with engine.metadata.step([], []):
        pass
    assert not engine.check()


def test_a_step_can_be_entered_by_an_exit_stack_or_by_hand():
    cache = make_cache()
    metadata = make_metadata(cache)
    with ExitStack() as stack:
        assert stack.enter_context(metadata.step([0], [3])) is metadata
    block = metadata.step([0], [2])
    assert hasattr(block, "__exit__")
    block.__enter__()
    assert hasattr(block, "__exit__") and metadata.seq_lens == [2]
    with pytest.raises(InvalidInputError, match="entered before"), block:
        pass
    block.__exit__(None, None, None)
    assert cache.num_tokens(0) == 5

    metadata.step([0, 1], [1, 1]).__enter__()  # Nothing holds this block, so it rolls back.
    assert cache.num_tokens(0) == 5 and 1 not in cache
    cache.free(0)


def test_a_refused_inner_step_leaves_the_outer_one_open():
    cache, encoder = make_cache(), make_cache(cache_type=CacheType.CROSS)
    metadata = make_metadata(cache, cross=make_metadata(encoder))
    with metadata.cross.step([0], [0], seq_lens_kv=[3]):
        with pytest.raises(InvalidInputError, match="already inside step"), metadata.step([1], [1]):
            pass
        assert metadata.cross.seq_lens_kv == [3]
    assert encoder.num_tokens(0) == 3 and 1 not in cache
