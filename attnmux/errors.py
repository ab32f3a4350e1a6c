"""The errors that attnmux raises. Each is also the built-in kind that fits it."""


class AttnmuxError(Exception):
    """The base of every error that attnmux raises."""


class UnknownBackendError(AttnmuxError, ValueError, LookupError):
    """No backend has that name."""


class BackendUnavailableError(AttnmuxError, RuntimeError, ImportError):
    """The backend exists, but this machine lacks something that it needs."""


class UnsupportedError(AttnmuxError, NotImplementedError):
    """The request makes sense, but the backend cannot honour it."""


class InvalidInputError(AttnmuxError, ValueError):
    """An argument is wrong. Nothing was written."""


class OutOfPagesError(AttnmuxError, RuntimeError, MemoryError):
    """The pool has `free` pages where `needed` were asked for. Nothing was changed."""

    def __init__(self, needed: int, free: int) -> None:
        super().__init__(needed, free)
        self.needed = needed
        self.free = free

    def __str__(self) -> str:
        return (
            f"the KV cache is out of pages: {self.needed} needed, {self.free} free; "
            "free or swap out a request, or raise max_tokens"
        )
