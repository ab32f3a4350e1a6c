"""The base class of the configuration types, and the bounded integers that their fields use."""

from typing import Annotated, Any, TypeAlias, dataclass_transform

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from attnmux.errors import InvalidInputError
from attnmux.limits import MAX_POSITION

# Python's integers have no limit, but NumPy's and a kernel's do. An unbounded field would overflow far from its source.
Size: TypeAlias = Annotated[int, Field(ge=0, le=MAX_POSITION)]
PositiveSize: TypeAlias = Annotated[int, Field(gt=0, le=MAX_POSITION)]


@dataclass_transform(field_specifiers=(Field,))
class Config(BaseModel):
    """A frozen and hashable record that takes its fields by position or by name.

    Raises:
        InvalidInputError: A field is missing, unknown or out of range, or two fields contradict each other.
        TypeError: There are too many positional arguments, or a field is given twice.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        class_name = type(self).__name__
        field_names = list(type(self).model_fields)
        positional = dict(zip(field_names, args, strict=False))
        if len(args) > len(field_names) or kwargs.keys() & positional.keys():
            raise TypeError(f"{class_name} takes each of {', '.join(field_names)} at most once")
        try:
            super().__init__(**positional, **kwargs)
        except ValidationError as error:
            problems = "; ".join(_describe(detail) for detail in error.errors())
            raise InvalidInputError(f"{class_name}: {problems}") from None


def _describe(detail: ErrorDetails) -> str:
    """Words one of pydantic's findings, with the field and the value that it is about."""
    field = ".".join(map(str, detail["loc"]))
    message = detail["msg"].removeprefix("Value error, ")
    if not field:
        return message
    if detail["type"] == "missing":
        return f"{field} is required"
    return f"{field}={detail['input']!r:.80}: {message}"
