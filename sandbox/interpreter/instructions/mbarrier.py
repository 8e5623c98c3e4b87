"""mbarriers: arrivals, transaction counts and phases."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from vibegemm.sandbox.interpreter.clocks import Engine
from vibegemm.sandbox.interpreter.decoding import (
    ORDERINGS,
    SCOPES,
    Gate,
    Instruction,
    Reader,
    Run,
    Steps,
    decodes,
)
from vibegemm.sandbox.interpreter.errors import ThreadFault
from vibegemm.sandbox.interpreter.formats import Array
from vibegemm.sandbox.interpreter.syntax import Operand
from vibegemm.sandbox.interpreter.threads import WARP, Lanes, warps_of
from vibegemm.sandbox.interpreter.wave import Wave

_SIZE = 8
_LIMIT = 2**20


class Mbarrier:
    def __init__(self, wave: Wave, position: int, count: int, thread: int) -> None:
        self.wave = wave
        self.position = position
        block, offset = divmod(position, wave.shared.stride)
        self.block = block
        self.agent = wave.clocks.mbarrier_agent(block % wave.geometry.cluster_size, offset)
        self.expected = self.pending = count
        self.bytes = 0
        self.phase = 0
        self.in_flight: deque[tuple[int, int]] = deque()
        """The bytes and the time of each copy that will complete here."""
        self.gathered = np.zeros(wave.clocks.agents, np.int32)
        self.published = self.gathered.copy()
        """What a thread learns by seeing that the last phase has completed."""
        self._creator, self._created = thread // WARP, wave.clocks.tick()
        self._aware: set[int] = set()

    def __str__(self) -> str:
        return f"the mbarrier in {self.wave.shared.place(self.position)}"

    def check_visible(self, threads: Array, warps: Array) -> None:
        if self._aware.issuperset(warps.tolist()):
            return
        self._aware.update(warps.tolist())
        clocks = self.wave.clocks
        early = (clocks.known[warps, self._creator % clocks.warps] < self._created) & (warps != self._creator)
        if early.any():
            scope = "block" if self.wave.geometry.block[threads[0]] == self.block else "cluster"
            deed = f"uses {self} with no {scope} barrier after its initialisation"
            raise ThreadFault("race", warps[early][0] * WARP, deed)

    def expect(self, count: int, thread: int) -> None:
        self.bytes += count
        if abs(self.bytes) >= _LIMIT:
            raise ThreadFault(
                "trap", thread, f"makes {self} expect {self.bytes} bytes, which is 2^20 or more"
            )

    def arrive(self, threads: Array, count: int, known: Array) -> None:
        np.maximum(self.gathered, known, out=self.gathered)
        self.wave.device.progress += 1
        while count:
            if not self.pending:
                deed = f"arrives on {self}, whose phase has had all its {self.expected} arrivals already"
                raise ThreadFault("race", threads[0], deed)
            taken = min(count, self.pending)
            self.pending, count = self.pending - taken, count - taken
            self.advance()

    def advance(self) -> None:
        if not self.pending and not self.bytes:
            self.phase, self.pending, self.published = self.phase + 1, self.expected, self.gathered.copy()

    def complete_copies(self) -> bool:
        """Complete copies in the order issued, and no more of them than the phase needs."""
        phase, any_in_flight = self.phase, bool(self.in_flight)
        while self.in_flight and self.phase == phase:
            count, self.gathered[self.agent] = self.in_flight.popleft()
            self.bytes -= count
            self.advance()
        return any_in_flight

    def describe(self) -> str:
        arrivals = f"{self.pending} of its {self.expected} arrivals"
        lacks = [arrivals] * bool(self.pending) + [f"{self.bytes} bytes"] * (self.bytes > 0)
        faults = [f"lacks {' and '.join(lacks)}"] * bool(lacks)
        faults += [f"has had {-self.bytes} bytes more than were expected"] * (self.bytes < 0)
        return (
            f"waits for phase {self.phase} (parity {self.phase % 2}) of {self}, which {', and '.join(faults)}"
        )


class Mbarriers(dict[int, Mbarrier]):
    """Those of a wave, by position."""

    def __init__(self, wave: Wave) -> None:
        self.wave = wave

    def find(self, position: int, threads: Array, warps: Array) -> Mbarrier:
        if position not in self:
            deed = f"uses {self.wave.shared.place(position)} as an mbarrier, before any mbarrier.init there"
            raise ThreadFault("uninitialised", threads[0], deed)
        self[position].check_visible(threads, warps)
        return self[position]


def locator(instruction: Instruction, operand: Operand, space: str) -> Callable[[Wave, Lanes], Array]:
    """The position of each thread's mbarrier."""
    instruction.needs.mbarriers = True
    address = instruction.shared_address(operand, space)
    return lambda wave, lanes: wave.shared.locate(lanes.pick(address(wave)), lanes.threads, _SIZE, _SIZE)


_Use = tuple[Mbarrier, Array, Array, int]


def _users(
    instruction: Instruction, operand: Operand, value: Reader
) -> Callable[[Wave, Lanes], Iterator[_Use]]:
    """Each mbarrier that is named, with the threads and warps that name it with the same value."""
    instruction.ignore("b64", *ORDERINGS, *SCOPES)
    locate = locator(instruction, operand, instruction.take_space())

    def uses(wave: Wave, lanes: Lanes) -> Iterator[_Use]:
        keys = locate(wave, lanes), lanes.pick(value(wave)), lanes.pick(wave.geometry.block)
        for threads, (position, number, _) in lanes.runs(*keys):
            warps = warps_of(threads)
            yield wave.state(Mbarriers).find(position, threads, warps), threads, warps, number

    return uses


@decodes("mbarrier.init", "mbarrier.inval")
def _initialise(instruction: Instruction) -> Run:
    instruction.ignore("b64")
    locate = locator(instruction, instruction.operands[0], instruction.take_space())
    count = instruction.source((*instruction.operands, "1")[1], "u32")

    def run(wave: Wave, lanes: Lanes) -> None:
        barriers = wave.state(Mbarriers)
        for threads, (position, arrivals) in lanes.runs(locate(wave, lanes), lanes.pick(count(wave))):
            if not 0 < arrivals < _LIMIT:
                raise ThreadFault("trap", threads[0], f"gives an mbarrier a count of {arrivals}")
            barriers[position] = Mbarrier(wave, position, arrivals, threads[0])
            if instruction.name == "mbarrier.inval":
                del barriers[position]

    return run


@decodes("mbarrier.arrive", "mbarrier.arrive_drop")
def _arrive(instruction: Instruction) -> Run:
    expects, drops = instruction.take("expect_tx"), instruction.name.endswith("drop")
    instruction.ignore("noComplete")
    state, address, amount, *_ = *instruction.operands, "1"
    uses, write = (
        _users(instruction, address, instruction.source(amount, "u32")),
        instruction.destination(state),
    )

    def run(wave: Wave, lanes: Lanes) -> None:
        phases = np.zeros(wave.geometry.width, np.uint64)
        wave.clocks.tick()
        for barrier, threads, warps, number in uses(wave, lanes):
            phases[threads] = barrier.phase
            count = len(threads) * (1 if expects else number)
            if expects:
                barrier.expect(len(threads) * number, threads[0])
            if drops:
                barrier.expected -= count
            if barrier.block != wave.geometry.block[threads[0]]:
                wave.shared.visit(barrier.position, wave.clocks.agent(Engine.THREADS, warps))
            barrier.arrive(threads, count, wave.clocks.release(warps))
        write(wave, lanes, phases)

    return run


@decodes("mbarrier.expect_tx", "mbarrier.complete_tx")
def _count_bytes(instruction: Instruction) -> Run:
    uses = _users(instruction, instruction.operands[0], instruction.source(instruction.operands[1], "u32"))
    sign = 1 if instruction.name == "mbarrier.expect_tx" else -1

    def run(wave: Wave, lanes: Lanes) -> None:
        for barrier, threads, _, number in uses(wave, lanes):
            barrier.expect(sign * len(threads) * number, threads[0])
            barrier.advance()

    return run


@decodes("cp.async.mbarrier.arrive")
def _arrive_after_copies(instruction: Instruction) -> Run:
    counts = instruction.take("noinc")
    uses = _users(instruction, instruction.operands[0], instruction.source("0", "u32"))

    def run(wave: Wave, lanes: Lanes) -> None:
        for barrier, threads, warps, _ in uses(wave, lanes):
            known = wave.clocks.release(warps)
            known[wave.clocks.agent(Engine.CP_ASYNC, warps)] = wave.clocks.now
            barrier.arrive(threads, len(threads) if counts else 0, known)

    return run


@decodes("mbarrier.try_wait", "mbarrier.test_wait")
def _wait(instruction: Instruction) -> Steps:
    """Both block until nothing else can run, and only then fail. The state of an arrival is its phase."""
    token = instruction.source(instruction.operands[2], "u32" if instruction.take("parity") else "u64")
    uses, write = (
        _users(instruction, instruction.operands[1], token),
        instruction.destination(instruction.operands[0]),
    )
    success = np.ones(1, np.bool_)

    def test(wave: Wave, lanes: Lanes) -> Array:
        complete = np.zeros(wave.geometry.width, np.bool_)
        for barrier, threads, warps, phase in uses(wave, lanes):
            if (barrier.phase ^ phase) & 1:
                complete[threads] = True
                wave.clocks.acquire(warps, barrier.published)
            else:
                wave.when_idle[barrier] = barrier.complete_copies
        return complete

    return [
        Gate(
            lambda wave, lanes: lanes if wave.timing_out else lanes.where(test(wave, lanes)),
            lambda wave, lanes: next(uses(wave, lanes))[0].describe(),
        ),
        lambda wave, lanes: write(wave, lanes, test(wave, lanes) if wave.timing_out else success),
    ]
