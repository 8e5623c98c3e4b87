"""A verdict against a candidate, on its way out of whatever found it."""

from typing import Any, Self

from vibegemm.kernels.errors import VibeGemmError
from vibegemm.sandbox.reports import Diagnostic, Report, Shape, Verdict


class Rejection(Report):
    verdict: Verdict
    diagnostics: tuple[Diagnostic, ...]
    shape: Shape | None = None
    label: str | None = None
    """Which contender, in a measurement."""
    printed: str = ""


class RejectedError(VibeGemmError):
    def __init__(self, rejection: Rejection) -> None:
        super().__init__(rejection)
        self.rejection = rejection

    def __str__(self) -> str:
        return " ".join(map(str, self.rejection.diagnostics))

    @classmethod
    def of(cls, verdict: Verdict, kind: str, message: str, line: int | None = None, **more: Any) -> Self:
        diagnostic = Diagnostic(kind=kind, message=message, line=line)
        return cls(Rejection(verdict=verdict, diagnostics=(diagnostic,), **more))

    def amended(self, **changes: Any) -> Self:
        return type(self)(self.rejection.model_copy(update=changes))
