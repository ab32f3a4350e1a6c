"""The methods of `KVCacheManager` that concern the prefix cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from attnmux.arrays import Ints, IntsLike, as_ints
from attnmux.errors import InvalidInputError
from attnmux.kvcache import naming, together
from attnmux.kvcache.ids import RequestId
from attnmux.kvcache.ledger import STEPPING, SWAPPED
from attnmux.kvcache.lookup import Hit
from attnmux.kvcache.prompt import Contents, Spans, read_prompt
from attnmux.kvcache.reading import CacheReading
from attnmux.kvcache.trail import Trail

_MAX_TOKEN_ID = 2**63 - 1


class PrefixReuse(CacheReading):
    """A base of `KVCacheManager`."""

    def admit(
        self,
        request_id: RequestId,
        token_ids: IntsLike,
        *,
        namespace: Any = None,
        contents: Contents | None = None,
        bidirectional_spans: Spans | None = None,
    ) -> int:
        """Creates a request for a prompt, starting it from the longest prefix that is cached.

        Args:
            request_id: A new id.
            token_ids: The whole prompt.
            namespace: A string, bytes, an integer or a tuple of them. Only requests with the same one share pages, so
                put in it whatever else changes the keys, such as an adapter.
            contents: `(start, end, identity)` for each run of tokens that stands for something which its ids don't
                tell, such as an image. The identity is of the same types as a namespace: use a digest of the pixels.
                Prompts share pages up to the first content in which they differ.
            bidirectional_spans: The `(start, end)` spans that the prompt's steps will be given. A hit never ends inside
                one, and pages are published only if the steps have exactly these.

        Returns:
            How many leading tokens are cached: whole pages, and never the last token. Feed only the rest.

        Raises:
            InvalidInputError: The request exists, the prompt is empty or longer than `max_seq_len`, or a content or
                a span lies outside it.
        """
        checked_id = self._ledger.check_new(request_id)
        tokens = as_ints(token_ids, "token_ids", high=_MAX_TOKEN_ID)
        if not 0 < len(tokens) <= self.max_seq_len:
            raise InvalidInputError(f"token_ids has {len(tokens)} tokens, expected 1 to {self.max_seq_len}")
        hit = self._match(tokens, namespace, contents, bidirectional_spans)
        self._prefixes.start(checked_id, hit)
        return hit.length

    def catch_up(self, request_ids: Sequence[RequestId]) -> dict[RequestId, int]:
        """Lets requests that were admitted together compute their common prompt once. Call it before each step.

        A request that has computed nothing yet moves up to the longest prefix that is cached by now. If another of the
        requests is about to compute its next page, it should wait for that, and is left out of the result. If this is
        interrupted, some of the requests may have moved, and it can be called again.

        Args:
            request_ids: The requests that still have some of their prompt to feed. Later ones wait for earlier ones.

        Returns:
            The requests that should step, of which there is at least one, with how many tokens each has cached.
        """
        return together.catch_up(self._ledger, self._prefixes, self.core.find(request_ids))

    def match_prefix(
        self,
        token_ids: IntsLike,
        *,
        namespace: Any = None,
        contents: Contents | None = None,
        bidirectional_spans: Spans | None = None,
    ) -> int:
        """Asks what `admit` would find, without creating a request or delaying an eviction.

        Args:
            token_ids: The whole prompt.
            namespace: As for `admit`.
            contents: As for `admit`.
            bidirectional_spans: As for `admit`.

        Returns:
            How many leading tokens are cached.
        """
        self._ledger.check_open()
        tokens = as_ints(token_ids, "token_ids", high=_MAX_TOKEN_ID)
        return self._match(tokens, namespace, contents, bidirectional_spans).length

    def record_tokens(self, request_id: RequestId, token_ids: IntsLike) -> None:
        """Names generated tokens, so that their pages can be reused. Without prefix reuse it does nothing.

        Args:
            request_id: A request that `admit` created, or a fork of one. It may be swapped out or inside a step.
            token_ids: The ids that follow those named so far, given before or after the step that caches them.

        Raises:
            InvalidInputError: Prefixes are reused, and the request did not come from `admit`.
        """
        record = self._ledger.record_of(request_id, STEPPING, SWAPPED)
        tokens = as_ints(token_ids, "token_ids", high=_MAX_TOKEN_ID)
        if not self._prefixes.enabled:
            return
        if record not in self._ledger.trails:
            raise InvalidInputError(f"request {request_id!r} was not admitted, so its prompt's ids are unknown")
        naming.name_tokens(self._ledger, self._prefixes, np.array([record]), tokens, np.array([len(tokens)]))

    def reset_prefix_cache(self) -> None:
        """Forgets every reusable prefix, and frees the idle pages. Call it when the model's weights have changed.

        Requests in flight go on with the pages that they have, but neither they nor their forks publish any.
        """
        self._ledger.check_open()
        self._prefixes.withdraw()

    def _match(self, token_ids: Ints, namespace: object, contents: Contents | None, spans: Spans | None) -> Hit:
        prompt = read_prompt(token_ids, self.tokens_per_block, namespace, contents, spans)
        if not self._prefixes.enabled:
            token_ids = token_ids[:0]
        return self._prefixes.match(Trail.of(prompt, token_ids, self.tokens_per_block))
