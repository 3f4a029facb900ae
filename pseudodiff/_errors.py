"""The exception for invalid input, and the parameters that its message refers to."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Parameter:
    """A parameter of a public function. It is formatted as `name`, or as `name=value` if a value is given."""

    name: str
    value: object = ...

    def __str__(self) -> str:
        if self.value is ...:
            return f"`{self.name}`"
        return f"`{self.name}={self.value!r}`"


class FunctionCall:
    """A call of a function in `pseudodiff.tl`. It is formatted as `pseudodiff.tl.name(adata, keyword=value)`."""

    def __init__(self, name: str, *keywords: Parameter) -> None:
        self.name = name
        self.keywords = keywords

    def __str__(self) -> str:
        keywords = "".join(f", {keyword.name}={keyword.value!r}" for keyword in self.keywords)
        return f"`pseudodiff.tl.{self.name}(adata{keywords})`"


@dataclass(frozen=True)
class LabelSelection:
    """The cells that have one label in a column of `obs`. It is formatted as {'column': 'label'}."""

    column: str
    label: str

    def __str__(self) -> str:
        return repr({self.column: self.label})


# A part of a message in Python syntax, which the command line translates to its own syntax.
MessageParameter = Parameter | FunctionCall | LabelSelection


def normalize_parameters(parameters: Iterable[str | MessageParameter]) -> tuple[MessageParameter, ...]:
    """Convert each plain name to a `Parameter`."""
    return tuple(Parameter(item) if isinstance(item, str) else item for item in parameters)


class InputError(ValueError):
    """The data or an option is invalid. The message names the cause and the remedy."""

    def __init__(self, message: str, *, parameters: Iterable[str | MessageParameter] = ()) -> None:
        super().__init__(message)
        # The command line replaces each of these in the message with its own option.
        self.parameters = normalize_parameters(parameters)
