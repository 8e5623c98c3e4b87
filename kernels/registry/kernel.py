"""A request for a kernel, and a kernel as the registry hands it out."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal, Self

from vibegemm.kernels import expressions
from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.candidate.header import Header, parse_header
from vibegemm.kernels.candidate.plan import Plan, View, resolve, scope, unmet_precondition
from vibegemm.kernels.errors import InputError
from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.problem import Problem
from vibegemm.kernels.family.render import render
from vibegemm.kernels.runtime.driver import Gpu
from vibegemm.kernels.specs import Spec

Origin = Literal["model", "tuned", "registered", "given"]

LAUNCH_CONSTANTS = ("splits", "band")
"""The fields of a configuration that a launch sets, so that their values share one binary."""


class NoKernelError(InputError):
    """No kernel can serve a request as it stands."""


@dataclass(frozen=True)
class Request:
    spec: Spec
    dimensions: Mapping[str, int]
    views: Mapping[str, View]
    architecture: Architecture
    gpu: Gpu

    @classmethod
    def dense(cls, spec: Spec, dimensions: Mapping[str, int], architecture: Architecture, gpu: Gpu) -> Self:
        return cls(spec, dimensions, spec.views(dimensions), architecture, gpu)

    @cached_property
    def misaligned(self) -> frozenset[str]:
        """The tensors whose rows do not start on 16 bytes, and the outputs whose rows do not end so.

        A TMA store writes whole groups of 16 bytes, which would reach past the end of such a row.
        """
        return frozenset(
            name
            for name, view in self.views.items()
            if view.alignment < 16
            or (name in self.spec.outputs and len(view.shape) > 1 and view.shape[-1] * view.dtype.size % 16)
        )

    @cached_property
    def problem(self) -> Problem:
        return Problem.of(self.spec, self.architecture, self.dimensions, self.gpu.sms, self.misaligned)

    def irregular(self, known: Collection[str] = ()) -> set[str]:
        """The tensors that differ from fresh dense ones in more than these header names tell."""
        return {name for name, view in self.views.items() if not _is_described(name, view, known)}


@dataclass(frozen=True)
class Kernel:
    source: str
    origin: Origin
    config: Config | None = None
    """Where it is the family's own render."""
    overrides: Mapping[str, int] = field(default_factory=dict)
    """Values for the constants of its header."""
    reads_strides: bool = False
    """Whether it follows the strides that its header names. The judge checks dense tensors only."""

    @classmethod
    def of_family(cls, config: Config, spec: Spec, architecture: Architecture, origin: Origin) -> Self:
        overrides = {name: getattr(config, name) for name in LAUNCH_CONSTANTS}
        source = render(shared_form(config), spec, architecture)
        return cls(source, origin, config, overrides, reads_strides=True)

    @property
    def header(self) -> Header:
        return parse_header(self.source)

    def obstacle(self, request: Request) -> str | None:
        """The first of its preconditions that this request does not meet."""
        return unmet_precondition(self.header, self._scope(request))

    def plan(self, request: Request) -> Plan:
        return resolve(self.header, self._scope(request), request.views, tuple(request.spec.scalars))

    def must_copy(self, request: Request) -> set[str]:
        """The tensors that it can take only as dense copies at a fresh address."""
        unmet = self.obstacle(request)
        if unmet is None:
            return request.irregular(_layout_names(self.source) if self.reads_strides else ())
        if blamed := request.irregular() & {name.partition(".")[0] for name in expressions.names(unmet)}:
            return blamed
        raise NoKernelError(
            f"The kernel of {request.spec.variant_id} needs {unmet}, which this call does not meet."
        )

    def _scope(self, request: Request) -> dict[str, int]:
        return scope(self.header, request.dimensions, request.views, request.gpu.sms, self.overrides)


def shared_form(config: Config) -> Config:
    """The configuration whose binary this one runs."""
    return config.apply({name: min(getattr(config, name), 2) for name in LAUNCH_CONSTANTS})


def _is_described(name: str, view: View, known: Collection[str]) -> bool:
    if view.base_alignment < 16 and f"{name}.alignment" not in known:
        return False
    rank = len(view.shape)
    return all(
        view.strides[axis] == view.shape[axis + 1] * view.strides[axis + 1]
        or f"{name}.stride{axis}" in known
        or (axis == rank - 2 and f"{name}.pitch" in known)
        for axis in range(rank - 1)
    )


@lru_cache(maxsize=1024)
def _layout_names(source: str) -> frozenset[str]:
    """What a header learns of the tensors' layouts, in the names that it would use for them."""
    header = parse_header(source)
    arguments = [each for kernel in header.kernel for each in kernel.args if not isinstance(each, float)]
    written = [
        *header.constants.values(),
        *(header.preconditions or ()),
        *arguments,
        *(stride for each in header.tensor_map for stride in each.strides or ()),
    ]
    known = {name for expression in written for name in expressions.names(expression)}
    for each in header.tensor_map:
        if each.shape is None and each.strides is None and each.tensor not in arguments:
            known.update(f"{each.tensor}.stride{axis}" for axis in range(len(each.box)))
    return frozenset(known)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@lru_cache(maxsize=256)
def spec_digest(spec: Spec) -> str:
    """Of what a spec computes, whatever its notes and default shapes."""
    return digest(spec.model_dump_json(include={"tensors", "scalars", "ops", "outputs"}))
