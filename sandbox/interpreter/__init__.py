"""A functional interpreter of PTX, which checks kernels on a machine with no GPU. See docs/interpreter.md."""

from vibegemm.sandbox.interpreter.errors import Fault, OutOfTime, Unsupported
from vibegemm.sandbox.interpreter.launching import Trace, execute

__all__ = ["Fault", "OutOfTime", "Trace", "Unsupported", "execute"]
