"""A plan's launches: their memory, their arguments, and their blocks in waves."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from vibegemm.kernels.architectures import parse_architecture
from vibegemm.kernels.candidate.plan import Launch, LaunchError, Plan, Pointer, Scalar, TensorMap
from vibegemm.kernels.runtime.arguments import pack_number
from vibegemm.kernels.runtime.compiler import Binary, Entry
from vibegemm.sandbox.interpreter.buffers import BlockOrder, Buffer
from vibegemm.sandbox.interpreter.clocks import Clocks, Engine
from vibegemm.sandbox.interpreter.errors import Fault, Unsupported
from vibegemm.sandbox.interpreter.formats import Array, undefined
from vibegemm.sandbox.interpreter.instructions.tensor_maps import encode_tensor_map
from vibegemm.sandbox.interpreter.memory import (
    FIRST_VARIABLE_WINDOW,
    GRID_WINDOW,
    PARAMETER_WINDOW,
    LocalMemory,
    Region,
    base_of,
)
from vibegemm.sandbox.interpreter.program import Program, load_program
from vibegemm.sandbox.interpreter.scheduler import Scheduler
from vibegemm.sandbox.interpreter.shared import SharedMemory
from vibegemm.sandbox.interpreter.symbols import device_variables, literal
from vibegemm.sandbox.interpreter.syntax import Variable, parse
from vibegemm.sandbox.interpreter.threads import GROUP_SCRATCH, WARP, WARPGROUP, Geometry
from vibegemm.sandbox.interpreter.wave import Device, Wave
from vibegemm.sandbox.occupancy import RESERVED_SHARED_BYTES, blocks_per_sm

_WAVE_THREADS = 16 * 1024
"""Wide enough to hide the cost of a NumPy call, and narrow enough for the cache."""
_WAVE_BYTES = 128 * 1024 * 1024
_GRID_BARRIER_BYTES = 8


@dataclass
class Trace:
    """What launches leave behind, beside their results."""

    variables: dict[str, Array] = field(default_factory=dict)
    """The `__device__` variables, which keep their values from one call to the next."""
    coverage: dict[tuple[int, ...], bool] = field(default_factory=dict)
    """Whether each access, barrier and multiplication has run, by its source line and its callers'."""
    unwritten_read: Fault | None = None
    """The last call's first read of unwritten shared memory. It may have been harmless."""


def execute(
    binary: Binary,
    plan: Plan,
    buffers: Mapping[str, Array],
    scalars: Mapping[str, float],
    *,
    sms: int,
    deadline: float | None = None,
    trace: Trace | None = None,
) -> str:
    """Run the plan's launches in order, and return what they printed.

    `buffers` has the bytes of each tensor and workspace, and is changed in place. `deadline` is a value of
    `time.monotonic`.
    Raises `Unsupported`, `Fault`, `OutOfTime`, or `LaunchError` if the kernel's attributes forbid a launch.
    """
    programs = [load_program(binary.ptx, launch.name) for launch in plan.launches]
    device = Device(sms, math.inf if deadline is None else deadline)
    trace = trace or Trace()
    trace.unwritten_read = None
    _add_variables(device, device_variables(parse(binary.ptx)), trace.variables)
    windows = {
        name: window for window, name in enumerate(buffers, FIRST_VARIABLE_WINDOW + len(device.windows))
    }
    device.windows |= {window: Region(name, buffers[name]) for name, window in windows.items()}
    try:
        for launch, program in zip(plan.launches, programs, strict=True):
            entry = binary.entries[launch.name]
            device.windows[PARAMETER_WINDOW] = _parameters(launch, program, entry, windows, scalars)
            with np.errstate(all="ignore"):
                _Grid(device, _with_attributes(launch, program), program, binary).run(trace)
    except Fault as fault:
        fault.printed = device.printed
        if fault.kind == "trap" and "%envreg" in binary.ptx and not launch.cooperative:
            fault.message += " grid.sync() needs cooperative = true in the header."
        raise
    for block, lines in (effect for program in programs for effect in program.effects()):
        trace.coverage[lines] = trace.coverage.get(lines, False) or block in device.reached
    return device.printed


def _add_variables(device: Device, declared: Mapping[int, Variable], contents: dict[str, Array]) -> None:
    addresses = {variable.name: base_of(window) for window, variable in declared.items()}

    def initial_value(text: str, variable: Variable) -> Array:
        # An address is written `generic(name)+8`, or a byte at a time as `0xFF00(generic(name)+8)`.
        if found := re.fullmatch(r"(?:(0x\w+)\()?(?:generic\()?([A-Za-z_$][\w$]*)\)?(?:\+(\d+))?\)?", text):
            mask = int(found[1] or "-1", 0)
            text = str((addresses[found[2]] + int(found[3] or 0) & mask) // (mask & -mask))
        return literal(text, variable.type)

    for window, variable in declared.items():
        if variable.name not in contents:
            try:
                given = b"".join(initial_value(text, variable).tobytes() for text in variable.initial)
            except (KeyError, ValueError):
                raise Unsupported(f"the initial value of {variable.name}") from None
            contents[variable.name] = np.zeros(variable.size, np.uint8)
            contents[variable.name][: len(given)] = np.frombuffer(given, np.uint8)
        device.windows[window] = Region(variable.name, contents[variable.name])


def _parameters(
    launch: Launch,
    program: Program,
    entry: Entry,
    windows: Mapping[str, int],
    scalars: Mapping[str, float],
) -> Region:
    data = np.zeros(program.symbols.sizes["param"], np.uint8)
    for argument, parameter, offset in zip(
        launch.arguments, entry.parameters, program.symbols.parameter_offsets, strict=True
    ):
        match argument:
            case TensorMap():
                packed = encode_tensor_map(argument, base_of(windows[argument.buffer]))
            case Pointer(buffer):
                packed = pack_number(base_of(windows[buffer]), parameter)
            case Scalar(name):
                packed = pack_number(scalars[name], parameter)
            case _:
                packed = pack_number(argument, parameter)
        data[offset : offset + len(packed)] = np.frombuffer(packed, np.uint8)
    return Region("the kernel's parameters", data)


def _with_attributes(launch: Launch, program: Program) -> Launch:
    """Apply `__launch_bounds__` and `__cluster_dims__`, as the driver does."""
    directives, threads = program.kernel.directives, math.prod(launch.block)
    most = math.prod(directives.get("maxntid") or directives.get("reqntid") or launch.block)
    if threads > most:
        raise LaunchError(
            f"{launch.name}: a block has {threads} threads; its __launch_bounds__ allow {most}."
        )
    x, y, z, *_ = *directives.get("reqnctapercluster", launch.cluster), 1, 1
    fits = not any(size % step for size, step in zip(launch.grid, (x, y, z), strict=True))
    if launch.cluster not in ((1, 1, 1), (x, y, z)) or not fits:
        raise LaunchError(f"{launch.name}: the grid or the cluster does not suit __cluster_dims__{x, y, z}.")
    return replace(launch, cluster=(x, y, z))


class _Grid:
    """The blocks of one launch."""

    def __init__(self, device: Device, launch: Launch, program: Program, binary: Binary) -> None:
        self.device, self.launch, self.program, self.binary = device, launch, program, binary
        registers = binary.entries[launch.name].registers
        self.registers = max(8, registers + -registers % 8)
        self.needs = program.symbols.needs
        threads = math.prod(launch.block)
        self.stride = threads + -threads % (WARPGROUP if self.needs.warpgroups else WARP)
        self.cluster_size = math.prod(launch.cluster)
        static_end = program.symbols.sizes["shared"]
        self.shared_end = (
            program.dynamic_shared_memory + launch.shared_memory if launch.shared_memory else static_end
        )
        self.order = BlockOrder(self.needs.global_granule)
        device.windows[GRID_WINDOW] = Region("the grid's barrier", np.zeros(_GRID_BARRIER_BYTES, np.uint8))
        for window, region in device.windows.items():
            if window != PARAMETER_WINDOW:
                device.windows[window] = Buffer(region.name, region.data, self.order)

    def run(self, trace: Trace) -> None:
        clusters = math.prod(self.launch.grid) // self.cluster_size
        # Whether a cooperative grid fits is a question for the real card, and not for these few SMs.
        room = self._resident_clusters() if self.needs.polls and not self.launch.cooperative else clusters
        started = 0
        stuck: list[Scheduler] = []
        while started < clusters or stuck:
            progress = self.device.progress
            free = room - sum(scheduler.resident_blocks for scheduler in stuck) // self.cluster_size
            count = min(clusters - started, self._clusters_per_wave(), free)
            running = [*stuck, self._start(range(started, started + count))] if count else stuck
            started += count
            try:
                stuck = [scheduler for scheduler in running if not scheduler.run()]
            finally:
                for scheduler in running:
                    trace.unwritten_read = trace.unwritten_read or scheduler.wave.shared.poisoned
            if stuck and not (self.needs.polls and (count or progress != self.device.progress)):
                fault = stuck[0].deadlock()
                if self.needs.polls and started < clusters:
                    resident = f"Only {room * self.cluster_size} blocks fit on {self.device.sms} SMs at once"
                    fault.message += f" {resident}, and the others cannot start."
                raise fault

    def _resident_clusters(self) -> int:
        architecture = parse_architecture(re.findall(r"\.target\s+(\w+)", self.binary.ptx)[0])
        blocks = blocks_per_sm(
            architecture, self.stride, self.registers, self.shared_end - RESERVED_SHARED_BYTES
        )
        return max(1, max(1, blocks) * self.device.sms // self.cluster_size)

    def _clusters_per_wave(self) -> int:
        threads = self.cluster_size * self.stride
        granules = self.cluster_size * self.shared_end // self.needs.granule
        # Most of it is the time of each reader's last read of each granule.
        shadow = 4 * granules * Engine.CP_ASYNC * threads // WARP
        size = shadow + threads * self.program.symbols.sizes["local"]
        return max(1, min(_WAVE_THREADS // threads, _WAVE_BYTES // size))

    def _start(self, clusters: range) -> Scheduler:
        symbols = self.program.symbols
        geometry = Geometry(self.launch, clusters, self.stride, self.device.sms)
        clocks = Clocks(geometry, mbarriers=self.needs.mbarriers)
        shared = SharedMemory(geometry, clocks, self.shared_end, self.needs.granule, symbols.shared_names())
        if GROUP_SCRATCH in self.binary.ptx:
            shared.open_reserved()
        blanks = {
            dtype: np.zeros(1, dtype) if dtype.kind == "b" else undefined(dtype.itemsize).view(dtype)
            for dtype in set(symbols.registers)
        }
        local = LocalMemory(geometry.width, symbols.sizes["local"])
        registers = [blanks[dtype] for dtype in symbols.registers]
        wave = Wave(self.device, self.order, shared, local, registers)
        if not any("setmaxnreg" in note for note in self.binary.notes):
            wave.adjustable_registers = self.registers
        return Scheduler(self.program, wave)
