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
    """A pool of the KV cache has too few pages, or too few slots of recurrent state. Nothing was changed.

    Attributes:
        needed: The pages that were asked for.
        free: The pages that the pool could have given.
        setting: The field of `KvCacheConfig` that sizes this pool.
    """

    def __init__(self, needed: int, free: int) -> None:
        super().__init__(needed, free)
        self.needed = needed
        self.free = free
        self.setting = "max_tokens"

    def __str__(self) -> str:
        unit = "slots of recurrent state" if self.setting == "max_state_slots" else "pages"
        return (
            f"the KV cache is out of {unit}: {self.needed} needed, {self.free} free; "
            f"free or swap out a request, or raise {self.setting}"
        )
