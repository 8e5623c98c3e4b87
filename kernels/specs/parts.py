"""A spec's tensors and operations, as they are written."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from vibegemm.kernels.candidate.header import DTypeName
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.specs.sizes import MAX_RANK, Name, Shape, WrittenSize, checked_name

_LARGEST_FP32 = 3.4028235e38


def suggest(word: str, known: Iterable[str]) -> str:
    """The likeliest of the known words, or else all of them."""
    choices = list(known)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Known: {', '.join(choices) or 'none'}."


def _number(written: Any) -> float:
    if type(written) not in (int, float) or not abs(written) <= _LARGEST_FP32:
        raise InputError(f"{written!r:.40} is not a number that FP32 can hold.")
    return float(written)


def _operand(written: Any) -> str | float:
    return checked_name(written) if isinstance(written, str) else _number(written)


Number = Annotated[float, BeforeValidator(_number)]
Operand = Annotated[str | float, BeforeValidator(_operand)]


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, written: Any) -> Any:
        for key in written if isinstance(written, dict) else ():
            if key not in cls.model_fields:
                raise InputError(f"Unknown key {key!r:.50}. {suggest(str(key), cls.model_fields)}")
        return written


class Tensor(Part):
    shape: tuple[WrittenSize, ...] = Field(max_length=MAX_RANK)
    dtype: DTypeName
    layout: Literal["row", "column"] = "row"
    """`column` stores the last two axes the other way round."""
    range: tuple[float | WrittenSize, float | WrittenSize] | None = None
    """The lowest and highest value that an input may hold, as for scales, indices and offsets."""
    ascending: bool = False
    """Whether an input's values never fall along its last axis, as offsets do not."""

    @property
    def stored_shape(self) -> Shape:
        return self.shape if self.layout == "row" else (*self.shape[:-2], *self.shape[:-3:-1])


class Op(Part):
    op: str = Field(max_length=48)
    inputs: tuple[Operand, ...] = Field(max_length=16)
    output: Name
    attributes: dict[str, Any] = Field(default_factory=dict, max_length=16)
