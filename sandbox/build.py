"""A compiled candidate, and the launches that it makes at a shape."""

import math
import re
from dataclasses import dataclass

from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.candidate.header import Header
from vibegemm.kernels.candidate.plan import Launch, LaunchError, Plan, resolve, scope
from vibegemm.kernels.expressions import cdiv
from vibegemm.kernels.runtime.arguments import check_launch
from vibegemm.kernels.runtime.compiler import Binary
from vibegemm.kernels.specs import Spec
from vibegemm.sandbox.rejection import RejectedError
from vibegemm.sandbox.reports import Resources, Shape, shape_text

REGISTERS_PER_SM = 65536
MAX_WORKSPACE_BYTES = 16 * 2**30


@dataclass(frozen=True)
class Build:
    header: Header
    binary: Binary
    architecture: Architecture
    """The task's, whose limits hold even where the binary is for a newer card."""

    def plan(self, spec: Spec, shape: Shape, sms: int) -> Plan:
        """Raises `RejectedError` for a launch that would be refused, with the limit and the value."""
        views = spec.views(shape)
        try:
            plan = resolve(self.header, scope(self.header, shape, views, sms), views, list(spec.scalars))
            if (workspace := sum(each.bytes for each in plan.workspaces)) > MAX_WORKSPACE_BYTES:
                raise LaunchError(
                    f"The workspaces have {workspace} bytes; the limit is {MAX_WORKSPACE_BYTES}."
                )
            for launch in plan.launches:
                check_launch(self.binary, launch, self.architecture)
                self._check_block(launch)
        except LaunchError as error:
            message = f"At {shape_text(shape)}: {error}"
            raise RejectedError.of("launch_error", "launch_refused", message, shape=shape) from None
        return plan

    def resources(self, launch: Launch) -> Resources:
        entry = self.binary.entries[launch.name]
        return Resources(
            kernel=launch.name,
            registers=entry.registers,
            spill_bytes=entry.spill_bytes,
            shared_memory=entry.static_shared_memory + launch.shared_memory,
        )

    def block_registers(self, launch: Launch) -> int:
        """Registers are handed out to whole warps, eight a thread at a time."""
        warps = cdiv(math.prod(launch.block), 32)
        return warps * 32 * 8 * cdiv(max(self.binary.entries[launch.name].registers, 1), 8)

    def _check_block(self, launch: Launch) -> None:
        name, threads = launch.name, math.prod(launch.block)
        text = re.split(rf"\.entry\s+{name}\s*\(", self.binary.ptx)[1].split(".entry")[0]
        if bounds := re.search(r"\.maxntid([\d, ]+)", text):
            most = math.prod(map(int, bounds[1].split(",")))
            if threads > most:
                raise LaunchError(
                    f"{name}: a block has {threads} threads; its __launch_bounds__ allow {most}."
                )
        if (registers := self.block_registers(launch)) > REGISTERS_PER_SM:
            raise LaunchError(
                f"{name}: a block of {threads} threads needs {registers} registers; the limit is "
                f"{REGISTERS_PER_SM}. State __launch_bounds__({threads}), or use fewer threads."
            )
        if launch.dependent_launch and "griddepcontrol.wait" not in text:
            raise LaunchError(
                f"{name} has dependent_launch = true and never runs griddepcontrol.wait, so it could read "
                "its inputs before they are written."
            )
