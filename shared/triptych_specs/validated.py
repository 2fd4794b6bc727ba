"""A base for settings that are frozen, hashable and strictly validated."""

import reprlib
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from triptych_specs.errors import InputError, did_you_mean
from triptych_specs.scalars import python_values


class Validated(BaseModel):
    """Raises `InputError` with one line where pydantic would give a report."""

    model_config = ConfigDict(
        frozen=True, strict=True, extra="forbid", allow_inf_nan=False, defer_build=True
    )

    def __init__(self, /, **fields: Any) -> None:
        known = type(self).model_fields
        for key in fields:
            if key not in known:
                raise InputError(f"unknown key {key!r}{did_you_mean(key, known)}")
        try:
            super().__init__(**python_values(fields))
        except ValidationError as error:
            raise InputError(_first_problem(error)) from None

    def replace(self, /, **changes: Any) -> Self:
        """A copy with some fields changed, validated like a new one."""
        return type(self)(**(dict(self) | changes))


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    if problem["type"] == "missing":
        return f"{problem['loc'][0]} is required"
    expectation = problem["msg"].removeprefix("Input ")
    return f"{problem['loc'][0]} {expectation}, not {reprlib.repr(problem['input'])}"
