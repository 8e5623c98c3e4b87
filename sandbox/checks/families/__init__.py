"""What the judge knows of each family of operations. Every module here is found by itself, and may have:

`RULES`: for an operation's name or kind, how far from the exact result an honest kernel may be.
`INPUTS`: for an operation's name, the inputs that cannot be drawn element by element.
"""

import importlib
import pkgutil
from functools import cache
from typing import Any, Literal


@cache
def table(name: Literal["RULES", "INPUTS"]) -> dict[str, Any]:
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return {key: entry for module in modules for key, entry in getattr(module, name, {}).items()}
