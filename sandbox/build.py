"""A compiled candidate, and the launches that it makes at a shape."""

import math
import re
from dataclasses import dataclass

from vibegemm.kernels.architectures import Architecture
from vibegemm.kernels.candidate.header import Header
from vibegemm.kernels.candidate.plan import Launch, LaunchError, Plan, resolve, scope
from vibegemm.kernels.runtime.arguments import check_launch
from vibegemm.kernels.runtime.compiler import Binary
from vibegemm.kernels.specs import Spec
from vibegemm.sandbox.occupancy import REGISTERS_PER_SM, block_registers, blocks_per_sm
from vibegemm.sandbox.rejection import RejectedError
from vibegemm.sandbox.reports import Resources, Shape, shape_text

MAX_WORKSPACE_BYTES = 16 * 2**30


def _refused(shape: Shape, reason: str) -> RejectedError:
    return RejectedError.of(
        "launch_error", "launch_refused", f"At {shape_text(shape)}: {reason}", shape=shape
    )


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
            raise _refused(shape, str(error)) from None
        return plan

    def resources(self, launch: Launch) -> Resources:
        entry = self.binary.entries[launch.name]
        return Resources(
            kernel=launch.name,
            registers=entry.registers,
            spill_bytes=entry.spill_bytes,
            shared_memory=entry.static_shared_memory + launch.shared_memory,
        )

    def blocks_per_sm(self, launch: Launch, architecture: Architecture) -> int:
        used = self.resources(launch)
        return blocks_per_sm(architecture, math.prod(launch.block), used.registers, used.shared_memory)

    def is_resident(self, spec: Spec, shape: Shape, sms: int) -> bool:
        """Whether each launch's blocks all fit on the card at once."""
        return all(
            math.prod(launch.grid) <= sms * self.blocks_per_sm(launch, self.architecture)
            for launch in self.plan(spec, shape, sms).launches
        )

    def check_cooperative(self, spec: Spec, shape: Shape, sms: int) -> None:
        """Raise the `RejectedError` that a card's driver would give a cooperative grid that does not fit."""
        for launch in self.plan(spec, shape, sms).launches:
            blocks, room = math.prod(launch.grid), sms * self.blocks_per_sm(launch, self.architecture)
            if launch.cooperative and blocks > room:
                raise _refused(
                    shape,
                    f"{launch.name} is cooperative and has {blocks} blocks; {sms} SMs hold {room} at once.",
                )

    def _check_block(self, launch: Launch) -> None:
        name, threads = launch.name, math.prod(launch.block)
        text = re.split(rf"\.entry\s+{name}\s*\(", self.binary.ptx)[1].split(".entry")[0]
        if bounds := re.search(r"\.maxntid([\d, ]+)", text):
            most = math.prod(map(int, bounds[1].split(",")))
            if threads > most:
                raise LaunchError(
                    f"{name}: a block has {threads} threads; its __launch_bounds__ allow {most}."
                )
        if (registers := block_registers(threads, self.binary.entries[name].registers)) > REGISTERS_PER_SM:
            raise LaunchError(
                f"{name}: a block of {threads} threads needs {registers} registers; the limit is "
                f"{REGISTERS_PER_SM}. State __launch_bounds__({threads}), or use fewer threads."
            )
        if launch.dependent_launch and "griddepcontrol.wait" not in text:
            raise LaunchError(
                f"{name} has dependent_launch = true and never runs griddepcontrol.wait, so it could read "
                "its inputs before they are written."
            )
