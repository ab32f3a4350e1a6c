"""The `with` block of `AttentionMetadata.step`, which no interrupt can leave open.

A context manager has gaps. A signal can raise after `__enter__` has returned, or on the first instruction of
`__exit__`, where no `try` covers it. A finalizer on the context manager would not help, because the traceback keeps
that alive. But the `with` statement looks `__exit__` up before it calls `__enter__`, holds the only reference to the
result, and drops it however the block is left. So the transaction watches that object, and closes when it goes.
"""

import weakref
from collections.abc import Callable
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Generic, TypeVar

from attnmux.errors import InvalidInputError
from attnmux.metadata.batch import Batch
from attnmux.metadata.transaction import StepTransaction

Metadata = TypeVar("Metadata")


class _WatchedMethod:
    """Binds a method as a `partial`, and tells the block about it.

    An ordinary bound method would not do: the interpreter takes it apart, and so drops it, before the call.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, block: "StepBlock[object] | None", owner: type) -> Callable[..., None]:
        if block is None:
            return self._method
        bound = partial(self._method, block)
        block.bound_exit = weakref.ref(bound)
        return bound


class StepBlock(Generic[Metadata]):
    """Begins a step on entry and gives the metadata. On exit it commits, or rolls back if the block has raised."""

    def __init__(self, metadata: Metadata, transaction: StepTransaction, batch: Batch) -> None:
        self.bound_exit: weakref.ref[object] | None = None
        self._metadata = metadata
        self._transaction = transaction
        self._batch = batch
        self._entered = False

    def __enter__(self) -> Metadata:
        if self._entered:
            raise InvalidInputError("this step has been entered before; call step() again")
        self._entered = True
        try:
            self._transaction.begin(self._batch, self._owner())
            return self._metadata
        except BaseException:
            self._transaction.close()
            raise

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if kind is None:
                self._transaction.commit()
        finally:
            self._transaction.close()

    if not TYPE_CHECKING:
        __exit__ = _WatchedMethod(__exit__)

    def _owner(self) -> object:
        """What lives for as long as the block is open. Under `ExitStack`, or entered by hand, that is the block."""
        bound_exit = None if self.bound_exit is None else self.bound_exit()
        return self if bound_exit is None else bound_exit
