"""Each module here lists its workloads as `WORKLOADS`."""

import importlib
import pkgutil
from functools import cache

from vibegemm.sandbox.bench.workload import Workload


@cache
def workloads() -> dict[str, Workload]:
    """All of them, by their spec's id."""
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return {workload.spec_id: workload for module in modules for workload in module.WORKLOADS}
