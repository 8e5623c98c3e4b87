"""A wave: the state of some clusters that run together, as one vector of threads."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vibegemm.sandbox.interpreter.buffers import BlockOrder
from vibegemm.sandbox.interpreter.clocks import Clocks
from vibegemm.sandbox.interpreter.formats import Array
from vibegemm.sandbox.interpreter.memory import LOCAL_WINDOW, SHARED_WINDOW, Part, Region, resolve
from vibegemm.sandbox.interpreter.shared import SharedMemory

PRINT_LIMIT = 64 * 1024
_OWN_WINDOWS = {"shared": SHARED_WINDOW, "local": LOCAL_WINDOW}


@dataclass
class Device:
    """What all the waves of all the launches have in common."""

    sms: int
    deadline: float
    windows: dict[int, Region] = field(default_factory=dict)
    reached: set[Hashable] = field(default_factory=set)
    """The basic blocks that some thread has run."""
    printed: str = ""
    progress: int = 0
    """Counts the events that could end another thread's wait."""


class Wave:
    def __init__(
        self, device: Device, order: BlockOrder, shared: SharedMemory, local: Region, registers: list[Array]
    ) -> None:
        self.device = device
        self.order = order
        self.geometry = geometry = shared.geometry
        self.shared = shared
        self.clocks: Clocks = shared.clocks
        self.windows = {**device.windows, SHARED_WINDOW: shared, LOCAL_WINDOW: local}
        self.registers = registers
        self.adjustable_registers: int | None = None
        """What each thread starts with, unless ptxas has dropped the kernel's `setmaxnreg`."""
        self.kept = 0
        """A bit for each register whose value threads that are not running will still need."""
        self.exited: Array = ~geometry.exists
        self.spinning = False
        """Whether the running threads have just polled memory and seen nothing new."""
        self.timing_out = False
        """Whether waits that may fail do so now, because nothing else can run."""
        self.when_idle: dict[Hashable, Callable[[], bool]] = {}
        """Asynchronous work that threads wait for. Each call says whether it completed any."""
        self.at_end: list[Callable[[], None]] = []
        self._polls: set[int] = set()
        self._states: dict[Callable[[Wave], Any], Any] = {}

    def state[State](self, kind: Callable[["Wave"], State]) -> State:
        """The state that a family of instructions keeps, made on first use."""
        if kind not in self._states:
            self._states[kind] = kind(self)
        state: State = self._states[kind]
        return state

    def resolve(
        self, space: str, addresses: Array, threads: Array, size: int, alignment: int = 0
    ) -> list[Part]:
        """Check accesses in a state space. Only shared and local addresses differ from generic ones."""
        if space in _OWN_WINDOWS:
            region = self.windows[_OWN_WINDOWS[space]]
            return [(slice(None), region, region.locate(addresses, threads, size, alignment or size))]
        windows = self.windows if space == "generic" else self.device.windows
        return resolve(windows, addresses, threads, size, alignment or size)

    def finish(self) -> None:
        """Call it when every thread has exited."""
        for complete in self.at_end:
            complete()
        # These refer back to the wave, and would keep its large arrays until the collector next ran.
        for held in (self.at_end, self.when_idle, self._states):
            held.clear()
        self.shared.check_exits()

    def note_poll(self, site: int, *seen: Array) -> None:
        """Threads that poll the same addresses and find the same values give way to the others."""
        poll = hash((site, *(np.ascontiguousarray(each).tobytes() for each in seen)))
        if poll in self._polls:
            self.spinning = True
        else:
            self._polls.add(poll)
            self.device.progress += 1
