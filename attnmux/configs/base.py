"""The base of the configuration types."""

from typing import Any, dataclass_transform

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from attnmux.errors import InvalidInputError


@dataclass_transform(field_specifiers=(Field,))
class Config(BaseModel):
    """Frozen and hashable. Takes its fields by position or name, and reports mistakes as `InvalidInputError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        owner, names = type(self).__name__, list(type(self).model_fields)
        if len(args) > len(names) or kwargs.keys() & names[: len(args)]:
            raise TypeError(f"{owner} takes each of {', '.join(names)} at most once")
        try:
            super().__init__(**dict(zip(names, args, strict=False)), **kwargs)
        except ValidationError as error:
            problems = "; ".join(_describe(detail) for detail in error.errors())
            raise InvalidInputError(f"{owner}: {problems}") from None


def _describe(detail: Any) -> str:
    field = ".".join(map(str, detail["loc"]))
    message = str(detail["msg"]).removeprefix("Value error, ")
    if not field:
        return message
    return f"{field} is required" if detail["type"] == "missing" else f"{field}={detail['input']!r:.80}: {message}"
