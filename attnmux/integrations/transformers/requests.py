"""The methods of `PagedModel` that change, save or send requests without running the model."""

import os
from collections.abc import Sequence
from typing import Any

from attnmux import KVCacheManager
from attnmux.arrays import IntsLike
from attnmux.errors import InvalidInputError
from attnmux.integrations.transformers.runner import Runner
from attnmux.kvcache.ids import RequestId
from attnmux.kvcache.request_state import RequestState
from attnmux.saving import SavedStates, StateFileError, open_states, receive_states, save_states, send_states

# The names under which a file holds a request's state in the decoder's cache and in the cross cache.
_STATE_NAMES = ("self", "cross")


class RequestMethods:
    """Keeps a request alike in the decoder's cache and the cross cache. It is the base of `PagedModel`."""

    _open_runner: Runner | None

    @property
    def cache(self) -> KVCacheManager:
        """The decoder's cache."""
        return self._runner.cache

    @property
    def cross_cache(self) -> KVCacheManager | None:
        """The cache of an encoder's keys and values, or None if the model is a decoder alone."""
        return self._runner.cache.cross_cache

    def catch_up(self, request_ids: Sequence[RequestId]) -> dict[RequestId, int]:
        """Lets admitted requests wait for a prefix that another is about to compute, and then start after it.

        Args:
            request_ids: The admitted requests that have some of their prompt left, the oldest first.

        Returns:
            Those that should be in the next step, each with how many of its tokens are cached. Give `step` the rest.

        Raises:
            InvalidInputError: A request is unknown.
        """
        ready = self.cache.catch_up(request_ids)
        return {request_id: self._runner.media.num_given(request_id) for request_id in ready}

    def fork(self, parent: RequestId, child: RequestId) -> None:
        """Starts a request that shares another's pages.

        Args:
            parent: The id of a known request.
            child: The new request's id.

        Raises:
            InvalidInputError: `parent` is unknown, or `child` exists.
        """
        self._check_unknown(child)
        try:
            for cache in self._caches:
                cache.fork(parent, child)
        except BaseException:  # An interrupt must not leave the child in one cache of two.
            self._free_everywhere(child)
            raise

    def reorder(self, request_ids: Sequence[RequestId], parents: IntsLike) -> None:
        """Exchanges histories among beams.

        Args:
            request_ids: The beams' ids.
            parents: Beam `b` continues the history of `request_ids[parents[b]]`.

        Raises:
            InvalidInputError: A request is unknown, or a parent is out of range.
        """
        for cache in self._caches:
            cache.reorder(request_ids, parents)

    def rewind(self, request_id: RequestId, num_tokens: int) -> None:
        """Drops a request's latest tokens, such as rejected drafts.

        Args:
            request_id: The request's id.
            num_tokens: How many to drop.

        Raises:
            InvalidInputError: The request is unknown, or cannot go back so far.
        """
        self._runner.media.check_rewind(request_id, num_tokens)
        self.cache.rewind(request_id, num_tokens)

    def keep_path(self, request_id: RequestId, num_draft: int, accepted: IntsLike) -> None:
        """Keeps one path of a tree that `step` has run, and drops the other drafts.

        Args:
            request_id: The request's id.
            num_draft: The number of tokens in the tree.
            accepted: The indices of the path's tokens, from its root on.

        Raises:
            InvalidInputError: The request is unknown, the indices are no such path, or the tree lies too far back.
            OutOfPagesError: The path lies in a shared page, and the cache has no room for a copy.
        """
        self._runner.media.check_rewind(request_id, num_draft)
        self.cache.keep_path(request_id, num_draft, accepted)

    def swap_out(self, request_id: RequestId) -> None:
        """Moves a request's decoder pages to the host. Its cross pages stay.

        Args:
            request_id: The request's id.

        Raises:
            InvalidInputError: The request is unknown, or is swapped out already.
        """
        self.cache.swap_out(request_id)

    def swap_in(self, request_id: RequestId) -> None:
        """Brings back a request that was swapped out.

        Args:
            request_id: The request's id.

        Raises:
            OutOfPagesError: The cache has no room for it.
            InvalidInputError: The request is not swapped out.
        """
        self.cache.swap_in(request_id)

    def free(self, request_id: RequestId) -> None:
        """Ends a request, and gives its pages back.

        Args:
            request_id: The request's id.

        Raises:
            InvalidInputError: The request is unknown.
        """
        try:
            for cache in self._caches:
                cache.free(request_id)
        except BaseException:
            if request_id not in self.cache:  # An interrupt must not leave the encoder's keys behind.
                self._free_everywhere(request_id)
            raise

    def save(self, request_id: RequestId, path: str | os.PathLike[str]) -> None:
        """Writes a request to a safetensors file, with a fingerprint of the model. The request stays in the cache.

        Args:
            request_id: The request's id.
            path: The file. One that exists is replaced only once the new one is whole. Each rank needs its own.

        Raises:
            InvalidInputError: The request is unknown, has keys from before a change of the weights, holds a tree, or
                has been given only a part of its pictures.
            OSError: The file cannot be written.
        """
        save_states(path, self._export(request_id), notes=self._runner.fingerprint.notes())

    def load(self, request_id: RequestId, path: str | os.PathLike[str]) -> int:
        """Starts a request from a file that `save` wrote. If it raises, no request has changed.

        Args:
            request_id: The new request's id.
            path: The file.

        Returns:
            How many tokens the request has.

        Raises:
            StateFileError: The file is damaged or newer than this release, or its fingerprint is not this model's.
            InvalidInputError: The request exists, or the file comes from a cache with other windows or another mapping.
            OutOfPagesError: The cache has no room for it.
            OSError: The file cannot be read.
        """
        self._checked_runner()
        with open_states(path) as saved:
            return self._import(request_id, saved)

    def send(self, request_id: RequestId, dst: int, group: Any = None) -> None:
        """Sends a request to a rank that calls `receive`. The request stays in this cache.

        Args:
            request_id: The request's id.
            dst: The receiving rank.
            group: The `torch.distributed` group. None means the world.

        Raises:
            InvalidInputError: As for `save`. Nothing was sent.
        """
        send_states(self._export(request_id), dst, group, notes=self._runner.fingerprint.notes())

    def receive(self, request_id: RequestId, src: int, group: Any = None) -> int:
        """Starts a request from the one that another rank sends.

        Args:
            request_id: The new request's id.
            src: The sending rank.
            group: The `torch.distributed` group. None means the world.

        Returns:
            How many tokens the request has.

        Raises:
            StateFileError: Its fingerprint is not this model's.
            InvalidInputError: As for `load`.
            OutOfPagesError: The cache has no room for it.
        """
        self._checked_runner()
        return self._import(request_id, receive_states(src, group))

    def _export(self, request_id: RequestId) -> dict[str, RequestState]:
        self._checked_runner().media.prepare_export(request_id)
        caches = zip(_STATE_NAMES, self._caches, strict=False)
        return {name: cache.export(request_id, lazy=True) for name, cache in caches}

    def _import(self, request_id: RequestId, saved: SavedStates) -> int:
        self._runner.fingerprint.check(saved.notes)
        caches = dict(zip(_STATE_NAMES, self._caches, strict=False))
        if saved.states.keys() != caches.keys():
            raise StateFileError(f"the model needs the states {list(caches)}, got {list(saved.states)!r:.80}")
        self._check_unknown(request_id)
        try:
            for name, cache in caches.items():
                cache.load(request_id, saved.states[name])
        except BaseException:
            self._free_everywhere(request_id)
            raise
        return self.cache.num_tokens(request_id)

    def _check_unknown(self, request_id: RequestId) -> None:
        if any(request_id in cache for cache in self._caches):
            raise InvalidInputError(f"request {request_id!r} is already in the cache")

    def _checked_runner(self) -> Runner:
        runner = self._runner
        runner.check_model()
        return runner

    @property
    def _runner(self) -> Runner:
        if self._open_runner is None:
            raise InvalidInputError("this PagedModel was detached")
        return self._open_runner

    @property
    def _caches(self) -> list[KVCacheManager]:
        return self._runner.cache.with_cross_cache()

    def _free_everywhere(self, request_id: RequestId) -> None:
        for cache in self._caches:
            if request_id in cache:
                cache.free(request_id)
