"""What the tools share: the form of an answer, common arguments, and a word on what is going on."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

RunId = Annotated[str, Field(description="The id that start_run gave.")]

progress_listener: ContextVar[Callable[[str], None] | None] = ContextVar("progress_listener", default=None)


class Answer(BaseModel):
    """A tool's result. Its fields are shown in order, so the verdict goes first; `next` is shown last."""

    model_config = ConfigDict(allow_inf_nan=False)

    next: str
    """The next move."""


def progress(message: str) -> None:
    """Tell the caller, if it listens, what a long call is doing."""
    if listener := progress_listener.get():
        listener(message)


def clip(text: str, limit: int) -> str:
    """The start of a long text, which says that it was cut."""
    return text if len(text) <= limit else f"{text[:limit]}[... {len(text) - limit} more characters]"
