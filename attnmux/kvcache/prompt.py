"""What identifies a prompt's pages besides its tokens: the namespace, its contents and its bidirectional spans."""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple, Self, TypeAlias

from attnmux.arrays import Ints, as_int
from attnmux.errors import InvalidInputError

Contents: TypeAlias = Iterable[tuple[int, int, object]]
Spans: TypeAlias = Iterable[Sequence[int]]


class Span(NamedTuple):
    """The positions `[start, end)` of a request."""

    start: int
    end: int


class _Content(NamedTuple):
    """Tokens whose embeddings do not follow from their ids."""

    start: int
    end: int
    digest: bytes

    def spelled(self) -> bytes:
        return b"content %d %d %b" % (self.start, self.end, self.digest)


class Prompt(NamedTuple):
    """What a request was admitted with, other than its ids.

    Attributes:
        length: Its tokens.
        root: The digest of its namespace, from which the keys of its pages start.
        marked: Where each content and each span begins, and its digest.
        marks: By a page's index, the digests of those that begin in it, which its key includes.
        spans: The rising spans whose tokens see each other in both directions.
        marked_end: Where the last of the contents and spans ends.
    """

    length: int
    root: bytes
    marked: tuple[tuple[int, bytes], ...]
    marks: dict[int, bytes]
    spans: tuple[Span, ...]
    marked_end: int

    @classmethod
    def of(
        cls,
        length: int,
        root: bytes,
        marked: tuple[tuple[int, bytes], ...],
        spans: tuple[Span, ...],
        marked_end: int,
        page_size: int,
    ) -> Self:
        """Works out the marks for a page size."""
        marks: dict[int, bytes] = {}
        for position, digest in marked:
            marks[position // page_size] = marks.get(position // page_size, b"") + digest
        return cls(length, root, marked, marks, spans, marked_end)

    def splits_a_span(self, position: int) -> bool:
        """Whether a token before this position sees one at or after it."""
        return any(span.start < position < span.end for span in self.spans)

    def spans_touching(self, start: int, end: int) -> list[Span]:
        """The spans that have a token among the positions `[start, end)`."""
        return [span for span in self.spans if span.start < end and start < span.end]


def read_prompt(
    token_ids: Ints, page_size: int, namespace: object, contents: Contents | None, spans: Spans | None
) -> Prompt:
    """Checks the arguments of `admit`."""
    length = len(token_ids)
    root = root_of(namespace)
    if contents is None and spans is None:
        return Prompt(length, root, marked=(), marks={}, spans=(), marked_end=0)
    checked_contents = _read_contents(contents, length)
    checked_spans = _read_spans(spans, length)
    # State files hold these digests, so what goes into them must stay as it is.
    marked = [(content.start, hashlib.sha256(content.spelled()).digest()) for content in checked_contents]
    for span in checked_spans:
        # The page in which a span begins has seen all of it, so its key covers the tokens of later pages too.
        inside = [each.spelled() for each in checked_contents if each.start < span.end and span.start < each.end]
        seen = b"span %d %d " % span + token_ids[span.start : span.end].tobytes() + b"".join(inside)
        marked.append((span.start, hashlib.sha256(seen).digest()))
    ends = [each.end for each in checked_contents] + [each.end for each in checked_spans]
    return Prompt.of(length, root, tuple(marked), checked_spans, max(ends, default=0), page_size)


def root_of(namespace: object) -> bytes:
    """The digest from which the keys of a namespace's pages start."""
    return _digest(namespace, "namespace")


def _read_contents(contents: Contents | None, length: int) -> list[_Content]:
    found = []
    for start, end, identity in _entries(contents, "contents", "start, end, identity", size=3):
        span = _read_range(start, end, "contents", length)
        if identity is None:
            raise InvalidInputError("an identity in contents must say what the tokens stand for, got None")
        found.append(_Content(span.start, span.end, _digest(identity, "an identity in contents")))
    return sorted(found)


def _read_spans(spans: Spans | None, length: int) -> tuple[Span, ...]:
    entries = _entries(spans, "bidirectional_spans", "start, end", size=2)
    found = sorted(_read_range(start, end, "bidirectional_spans", length) for start, end in entries)
    for earlier, later in pairwise(found):
        if later.start < earlier.end:
            raise InvalidInputError(f"bidirectional_spans must not overlap, got {tuple(earlier)} and {tuple(later)}")
    return tuple(span for span in found if span.end - span.start > 1)  # A single token sees itself anyway.


def _entries(given: Iterable[Iterable[object]] | None, name: str, fields: str, size: int) -> list[tuple[object, ...]]:
    if given is None:
        return []
    try:
        entries = [tuple(entry) for entry in given]
    except TypeError:
        entries = None
    if entries is None or any(len(entry) != size for entry in entries):
        raise InvalidInputError(f"{name} must be a list of ({fields}), got {given!r:.80}")
    return entries


def _read_range(start: object, end: object, name: str, length: int) -> Span:
    first = as_int(start, f"a start in {name}", 0, length - 1)
    return Span(first, as_int(end, f"an end in {name}", first + 1, length))


def _digest(identity: object, name: str) -> bytes:
    return hashlib.sha256(_spell(identity, name).encode()).digest()


def _spell(identity: object, name: str) -> str:
    """Takes only types whose text is their whole identity, since an object's address can come round again."""
    if isinstance(identity, tuple):
        return f"({','.join(_spell(part, name) for part in identity)})"
    if identity is None or isinstance(identity, str | bytes | int):
        return repr(identity)
    raise InvalidInputError(f"{name} must be a string, bytes, an integer or a tuple of them, got {identity!r:.80}")
