"""The errors that reach a user. Each message names the cause and the way out."""


class VibeGemmError(Exception):
    """An error whose message is fit to show as it is."""


class InputError(VibeGemmError, ValueError):
    """A bad argument or a broken rule. Nothing was changed."""


class MachineError(VibeGemmError, RuntimeError):
    """A fault of the installation or the machine. It is never held against a candidate."""
