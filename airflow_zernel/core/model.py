"""The base of everything that is validated or stored, and the types of input that several models share."""

from __future__ import annotations

import contextlib
import difflib
import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from airflow_zernel.core.errors import BadSpec

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

M = TypeVar("M", bound="Model")


class Model(BaseModel):
    """An immutable value that is either validated input or a stored format, and never both.

    A stored model has plain types and no input rules, so that a stricter rule cannot make a running job unreadable.
    """

    # No defer_build: in pydantic 2.11, threads that first use a model at once can get its parent's validator.
    model_config = ConfigDict(frozen=True, extra="forbid")

    def replace(self: M, **changes: Any) -> M:
        return self.model_copy(update=changes)

    @classmethod
    def from_arguments(cls: type[M], arguments: Mapping[str, Any]) -> M:
        """Validate what a user wrote. One error names every argument that is wrong."""
        with cls.explaining_errors():
            return cls.model_validate(arguments)

    @classmethod
    @contextlib.contextmanager
    def explaining_errors(cls) -> Iterator[None]:
        """Turn this model's validation errors into one `BadSpec` for the user."""
        try:
            yield
        except ValidationError as error:
            raise BadSpec("\n".join(cls._explain(problem) for problem in error.errors())) from None

    @classmethod
    def _explain(cls, problem: ErrorDetails) -> str:
        if not problem["loc"]:
            return problem["msg"].removeprefix("Value error, ")
        name, *keys = (part for part in problem["loc"] if part != "[key]")
        where = f"{name}" + "".join(f"[{key!r}]" for key in keys)
        if problem["type"] == "extra_forbidden":
            close = [] if keys else difflib.get_close_matches(where, cls.model_fields, n=1)
            return f"{where}: there is no such option." + "".join(f" Did you mean {match}?" for match in close)
        if problem["type"] == "missing":
            return f"{where}: this is required."
        advice = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        # What is given where a secret's name belongs may be the secret.
        return f"{where}: {advice}." if name == "secrets" else f"{where}: {advice} (got {problem['input']!r:.80})."


def matching(pattern: str, advice: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(advice)
        return text

    return AfterValidator(check)


def _as_text(value: Any) -> Any:
    """Numbers and paths become text. None does not, since it usually means a missing XCom."""
    return str(value) if isinstance(value, int | float) or hasattr(value, "__fspath__") else value


def _without_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("should not hold a NUL character, which no process can be given")
    return text


def _as_seconds(value: Any) -> Any:
    return value.total_seconds() if isinstance(value, timedelta) else value


def require_list(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError("should be a list with one item for each word, such as ['--epochs', '3']")
    return value


def one_or_more(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Text = Annotated[str, BeforeValidator(_as_text), AfterValidator(_without_nul)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_as_text), AfterValidator(_without_nul)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_as_seconds)]
SecondsOrZero = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_as_seconds)]
Words = Annotated[list[Text], BeforeValidator(require_list)]
NodePath = Annotated[Name, matching(r"(/|~/|~$).*", "should be an absolute path on the nodes")]
