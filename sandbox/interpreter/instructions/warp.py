"""What the lanes of a warp do together: shuffles, votes, matches, reductions and elections."""

from collections.abc import Callable

import numpy as np

from vibegemm.sandbox.interpreter.decoding import Gate, Instruction, Reader, Run, Steps, decodes
from vibegemm.sandbox.interpreter.errors import ThreadFault
from vibegemm.sandbox.interpreter.formats import Array
from vibegemm.sandbox.interpreter.threads import WARP, Lanes
from vibegemm.sandbox.interpreter.wave import Wave

_LANES = np.arange(WARP, dtype=np.uint32)
_EVERY_LANE = np.array([0xFFFFFFFF], np.uint32)


def ballot(flags: Array) -> Array:
    """For each thread, a word with a bit for each lane of its warp whose flag is set."""
    return np.packbits(flags, bitorder="little").view(np.uint32).repeat(WARP)


def _by_warp(wave: Wave, values: Array) -> Array:
    return np.broadcast_to(values, wave.geometry.width).reshape(-1, WARP)


def _explain_lanes(missing: int) -> str:
    return f"waits for the lanes {missing:#010x} of its warp, which never reach this instruction"


def convergence(members: Reader = lambda wave: _EVERY_LANE) -> Gate:
    """Holds threads until all the members of their warp that have not exited are there."""

    def missing(wave: Wave, lanes: Lanes) -> Array:
        absent: Array = members(wave) & ~ballot(lanes.mask | wave.exited)
        return absent

    return Gate(
        lambda wave, lanes: lanes if lanes.are_whole_warps else lanes.where(missing(wave, lanes) == 0),
        lambda wave, lanes: _explain_lanes(missing(wave, lanes)[lanes.threads[0]]),
    )


def whole(size: int, group: str) -> Gate:
    """Holds threads until all `size` of their warp or warpgroup are there."""

    def passes(wave: Wave, lanes: Lanes) -> Lanes | None:
        if size == WARP and lanes.are_whole_warps:
            return lanes
        return lanes.where(lanes.mask.reshape(-1, size).all(axis=1).repeat(size))

    return Gate(passes, lambda wave, lanes: f"waits for the rest of its {group}, which must all execute this")


WHOLE_WARP = whole(WARP, "warp")


def _collective(instruction: Instruction, compute: Callable[[Wave, Lanes, Array], list[Array]]) -> Steps:
    """An instruction whose last operand is its member mask. `compute` gets those that are present."""
    members = instruction.source(instruction.operands[-1], "b32")
    writers = instruction.destinations(instruction.operands[0])

    def run(wave: Wave, lanes: Lanes) -> None:
        present = members(wave) & ballot(lanes.mask)
        if outsiders := lanes.where(present & wave.geometry.special("%lanemask_eq") == 0):
            raise ThreadFault("trap", outsiders.threads[0], "is not in the member mask that it gives")
        for write, values in zip(writers, compute(wave, lanes, present), strict=False):
            write(wave, lanes, values)

    return [convergence(members), run]


@decodes("shfl.sync")
def _shuffle(instruction: Instruction) -> Steps:
    mode = instruction.require(["up", "down", "bfly", "idx"])
    value = instruction.source(instruction.operands[1], instruction.require(["b32"]))
    choice, control = instruction.sources(instruction.operands[2:4], "s32")

    def compute(wave: Wave, lanes: Lanes, present: Array) -> list[Array]:
        lane = wave.geometry.special("%laneid").view(np.int32)
        step, segment = choice(wave) & 31, control(wave) >> 8 & 31
        bound = lane & segment | control(wave) & 31 & ~segment
        origin = {
            "up": lane - step,
            "down": lane + step,
            "bfly": lane ^ step,
            "idx": lane & segment | step & ~segment,
        }[mode]
        valid = origin >= bound if mode == "up" else origin <= bound
        values = value(wave)
        if values.size > 1:
            values = values.take(np.arange(len(lane)) + (origin - lane) * valid)
        return [values, valid]

    return _collective(instruction, compute)


_VOTES: dict[str, Callable[[Array, Array], Array]] = {
    "ballot": lambda ayes, present: ayes,
    "all": np.equal,
    "any": lambda ayes, present: ayes != 0,
    "uni": lambda ayes, present: (ayes == 0) | (ayes == present),
}


@decodes("vote.sync")
def _vote(instruction: Instruction) -> Steps:
    count, vote = _VOTES[instruction.require(_VOTES)], instruction.source(instruction.operands[1], "pred")
    instruction.require(["pred", "b32"])
    return _collective(
        instruction, lambda wave, lanes, present: [count(ballot(lanes.mask & vote(wave)) & present, present)]
    )


@decodes("match")
def _match(instruction: Instruction) -> Steps:
    instruction.ignore("sync")
    mode = instruction.require(["any", "all"])
    value = instruction.source(instruction.operands[1], instruction.require(["b32", "b64"]))

    def compute(wave: Wave, lanes: Lanes, present: Array) -> list[Array]:
        values = _by_warp(wave, value(wave))
        equal = (
            np.packbits(values[:, :, None] == values[:, None, :], bitorder="little").view(np.uint32) & present
        )
        return [equal] if mode == "any" else [present * (equal == present), equal == present]

    return _collective(instruction, compute)


_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@decodes("redux.sync")
def _reduce(instruction: Instruction) -> Steps:
    name = instruction.require(_REDUCTIONS)
    value = instruction.source(instruction.operands[1], instruction.require(["u32", "s32", "b32"]))

    def compute(wave: Wave, lanes: Lanes, present: Array) -> list[Array]:
        values = _by_warp(wave, value(wave))
        # An absent lane counts as zero, or as the thread's own value where repeating one changes nothing.
        neutral = 0 if name in ("add", "xor") else values.reshape(-1, 1)
        terms = np.where(present[:, None] >> _LANES & 1, values.repeat(WARP, axis=0), neutral)
        return [_REDUCTIONS[name].reduce(terms, axis=1, dtype=values.dtype)]

    return _collective(instruction, compute)


@decodes("elect.sync")
def _elect(instruction: Instruction) -> Steps:
    def compute(wave: Wave, lanes: Lanes, present: Array) -> list[Array]:
        leader = np.bitwise_count(~present & present - 1).astype(np.uint32)
        return [leader, leader == wave.geometry.special("%laneid")]

    return _collective(instruction, compute)


@decodes("activemask")
def _active_mask(instruction: Instruction) -> Run:
    instruction.require(["b32"])
    write = instruction.destination(instruction.operands[0])
    return lambda wave, lanes: write(wave, lanes, ballot(lanes.mask))


class _Meeting:
    """`__syncwarp` lets lanes meet from different places in the code, so it keeps track of them."""

    def __init__(self, wave: Wave) -> None:
        self.waiting = np.zeros(wave.geometry.width, np.bool_)
        self.members = np.zeros(wave.geometry.width, np.uint32)

    def missing(self, wave: Wave) -> Array:
        absent: Array = self.members & ~ballot(self.waiting | wave.exited)
        return absent


@decodes("bar.warp.sync")
def _synchronise(instruction: Instruction) -> Steps:
    members = instruction.source(instruction.operands[0], "b32")

    def arrive(wave: Wave, lanes: Lanes) -> None:
        meeting = wave.state(_Meeting)
        meeting.waiting |= lanes.mask
        np.copyto(meeting.members, members(wave), where=lanes.mask)

    def passes(wave: Wave, lanes: Lanes) -> Lanes | None:
        meeting = wave.state(_Meeting)
        meeting.waiting &= meeting.missing(wave) != 0
        if met := lanes.where(~meeting.waiting):
            wave.clocks.order_lanes(met.warps)
        return met

    def explain(wave: Wave, lanes: Lanes) -> str:
        return _explain_lanes(wave.state(_Meeting).missing(wave)[lanes.threads[0]])

    return [arrive, Gate(passes, explain)]
