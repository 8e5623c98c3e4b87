"""The ways in which an interpreted launch can end early."""

from typing import Literal

FaultKind = Literal["deadlock", "out_of_bounds", "misaligned", "uninitialised", "race", "trap"]


class Unsupported(Exception):
    """The kernel uses something that the interpreter lacks, so nothing is known about it."""

    def __init__(self, instruction: str, line: int | None = None) -> None:
        super().__init__(instruction, line)
        self.instruction = instruction
        self.line = line

    def __str__(self) -> str:
        return f"The CPU interpreter does not implement {self.instruction}."


class Fault(Exception):
    """The kernel is wrong. `line` is in the candidate's source, and `printed` is its output until then."""

    def __init__(self, kind: FaultKind, message: str, line: int | None = None) -> None:
        super().__init__(kind, message, line)
        self.kind = kind
        self.message = message
        self.line = line
        self.printed = ""

    def __str__(self) -> str:
        return self.message


class OutOfTime(Exception):
    """The deadline passed while the kernel was still running. It may be slow here, or loop for ever."""

    def __init__(self, line: int | None = None) -> None:
        super().__init__(line)
        self.line = line

    def __str__(self) -> str:
        return "The CPU interpreter ran out of time" + (f" at line {self.line}." if self.line else ".")


class ThreadFault(Exception):
    """A fault as an instruction sees it. The scheduler makes a `Fault` of it, naming the thread and line."""

    def __init__(self, kind: FaultKind, thread: int, deed: str) -> None:
        super().__init__(kind, thread, deed)
        self.kind = kind
        self.thread = int(thread)
        self.deed = deed
