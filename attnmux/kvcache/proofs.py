"""The proofs of the steps whose layers the host could not see run."""

from collections import deque
from typing import NamedTuple

from attnmux.kvcache.provenance import Proof


class _Numbered(NamedTuple):
    number: int
    proof: Proof


class ProofQueue:
    """Numbers proofs from 1, in the order of their steps. What depends on one is taken to depend on all earlier ones.

    A step publishes its pages at once, under its proof's number, and the proof is awaited only when a hit needs it.
    A failure that is noticed sooner is merely remembered until then. So every rank acts on it in the same call, however
    far each one's device has come.

    Attributes:
        first_failure: The number of the first proof that has failed since `clear`, or None.
    """

    def __init__(self) -> None:
        self.first_failure: int | None = None
        self._count = 0
        self._unresolved: deque[_Numbered] = deque()

    def add(self, proof: Proof) -> int:
        """Gives a proof its number, and resolves the earlier ones that are ready. It never waits."""
        while self._unresolved and self._unresolved[0].proof.ready():
            self._resolve_oldest()
        self._count += 1
        self._unresolved.append(_Numbered(self._count, proof))
        return self._count

    def failure_up_to(self, number: int) -> int | None:
        """The first proof that failed, if it is this one or an earlier one. It may wait for the device."""
        while self._unresolved and self._unresolved[0].number <= number:
            self._resolve_oldest()
        if self.first_failure is not None and self.first_failure <= number:
            return self.first_failure
        return None

    def clear(self) -> None:
        """Forgets the unresolved proofs and the failure, once nothing depends on them."""
        self._unresolved.clear()
        self.first_failure = None

    def _resolve_oldest(self) -> None:
        oldest = self._unresolved[0]
        if self.first_failure is None and not oldest.proof.result():
            self.first_failure = oldest.number
        self._unresolved.popleft()
