"""The methods of `PagedModel` that change requests without running the model."""

from collections.abc import Sequence

from attnmux import KVCacheManager
from attnmux.arrays import IntsLike
from attnmux.errors import InvalidInputError
from attnmux.integrations.transformers.runner import Runner
from attnmux.kvcache.ids import RequestId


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
        return self._runner.cross_cache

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
        if any(child in cache for cache in self._caches):
            raise InvalidInputError(f"request {child!r} is already in the cache")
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
            InvalidInputError: The request is unknown, the indices do not rise, or the tree lies too far back.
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

    @property
    def _runner(self) -> Runner:
        if self._open_runner is None:
            raise InvalidInputError("this PagedModel was detached")
        return self._open_runner

    @property
    def _caches(self) -> list[KVCacheManager]:
        if self.cross_cache is None:
            return [self.cache]
        return [self.cache, self.cross_cache]

    def _free_everywhere(self, request_id: RequestId) -> None:
        for cache in self._caches:
            if request_id in cache:
                cache.free(request_id)
