"""Paired timing of anything that enqueues work on a CUDA stream.

A card's clock follows its power draw, so that the same kernel timed first and then second differs by a
tenth. Contenders therefore take turns in short blocks, each a CUDA graph, while the card never rests.
"""

import itertools
import math
import random
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from vibegemm.kernels.expressions import cdiv
from vibegemm.kernels.runtime.driver import api, checked
from vibegemm.sandbox.reports import ShapeTiming

type Enqueue = Callable[[int], object]
"""Enqueues one launch. It is given the launch's number in its block, by which it chooses an input set."""
type Capture = Callable[[Callable[[], None], int], Callable[[], object]]
"""Records what a function enqueues on a stream, and returns a function that enqueues it there again."""

MAX_LAUNCHES = 1000
_ROTATED_BYTES = 200_000_000
_BLOCK_MICROSECONDS = 6_000
_SLOW_MICROSECONDS = 30_000
_BUDGET_MICROSECONDS = 1_200_000
_WARM_ROUNDS = 7
_LEAST_ROUNDS = 14
_NARROW = 0.012


def input_sets(bytes_a_set: int) -> int:
    """How many sets of tensors to rotate through, so that none is still in L2 when its turn comes."""
    return min(cdiv(_ROTATED_BYTES, max(bytes_a_set, 1)), MAX_LAUNCHES)


class Steward:
    """Watches over a race. This one trusts the contenders."""

    def watch(self, label: str, launches: int) -> AbstractContextManager[object]:
        """Surrounds each wait for a block."""
        return nullcontext()

    def refresh(self) -> None:
        """Called between rounds. It may enqueue work, which is not timed."""

    def audit(self, label: str, launches: int) -> AbstractContextManager[object]:
        """Surrounds each contender's last block, which runs on its own."""
        return nullcontext()


def capture_graph(enqueue: Callable[[], None], stream: int) -> Callable[[], object]:
    driver = api()
    checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        enqueue()
    finally:
        ended = driver.cuStreamEndCapture(stream)
    graph = checked(ended)
    executable = checked(driver.cuGraphInstantiate(graph, 0))
    checked(driver.cuGraphDestroy(graph))
    checked(driver.cuGraphUpload(executable, stream))

    def replay() -> None:
        checked(driver.cuGraphLaunch(executable, stream))

    weakref.finalize(replay, driver.cuGraphExecDestroy, executable)
    return replay


def race(
    contenders: Mapping[str, Enqueue],
    stream: int,
    *,
    capture: Capture = capture_graph,
    steward: Steward | None = None,
) -> dict[str, tuple[float, ...]]:
    """Each contender's microseconds a launch, round by round, as `ShapeTiming.rounds` holds them.

    The stream must not be the default one, and a library must have made its first call.
    """
    track = _Track(stream, capture, steward or Steward())
    blocks = [track.calibrate(label, enqueue) for label, enqueue in contenders.items()]
    # A very slow contender would leave the others no time for their rounds, so it races apart.
    rounds = track.alternate([block for block in blocks if block.microseconds > _SLOW_MICROSECONDS])
    rounds |= track.alternate([block for block in blocks if block.microseconds <= _SLOW_MICROSECONDS])
    for block in blocks:
        with track.steward.audit(block.label, block.launches):
            last = track.finish(track.start(block))
        rounds[block.label] = rounds[block.label] or [last]
    return {label: tuple(rounds[label]) for label in contenders}


def is_settled(rounds: Mapping[str, list[float]]) -> bool:
    """Whether every ratio is known as well as it needs to be: closely near 1, and roughly far from it."""
    timing = ShapeTiming(shape={}, flops=0, rounds={label: tuple(each) for label, each in rounds.items()})
    ratios = (timing.speedup(one, other) for one, other in itertools.combinations(rounds, 2))
    return all(
        math.log(ratio.high / ratio.low) <= max(_NARROW, abs(math.log(ratio.value)) / 8) for ratio in ratios
    )


@dataclass
class _Block:
    label: str
    launches: int
    replay: Callable[[], object]
    microseconds: float = 0


@dataclass(frozen=True)
class _Running:
    block: _Block
    start: Any
    end: Any


@dataclass(frozen=True)
class _Track:
    stream: int
    capture: Capture
    steward: Steward

    def calibrate(self, label: str, enqueue: Enqueue) -> _Block:
        """A block of about the right length. One short launch overstates its time, so it grows in steps."""
        launches = 1

        def enqueue_all() -> None:
            for index in range(launches):
                enqueue(index)

        while True:
            block = _Block(label, launches, self.capture(enqueue_all, self.stream))
            each = self.finish(self.start(block))
            block.microseconds = each * launches
            wanted = min(round(_BLOCK_MICROSECONDS / each), MAX_LAUNCHES)
            if wanted <= 1.4 * launches:
                return block
            launches = min(wanted, 40 * launches)

    def alternate(self, blocks: list[_Block]) -> dict[str, list[float]]:
        rounds: dict[str, list[float]] = {block.label: [] for block in blocks}
        affordable = int(_BUDGET_MICROSECONDS / sum(block.microseconds for block in blocks)) if blocks else 0
        warm = min(_WARM_ROUNDS, affordable // 3)

        def turns() -> Iterator[_Block]:
            for number in range(affordable):
                timed = {label: each[warm:] for label, each in rounds.items()}
                if number > warm + _LEAST_ROUNDS and number % 4 == 2 and is_settled(timed):
                    return
                self.steward.refresh()
                # A fixed order could fall in step with the card's power control.
                yield from random.sample(blocks, len(blocks))

        # The next block is always enqueued before the last is awaited.
        running = None
        for block in turns():
            following = self.start(block, behind=running)
            if running is not None:
                rounds[running.block.label].append(self.finish(running))
            running = following
        if running is not None:
            rounds[running.block.label].append(self.finish(running))
        return {label: each[warm:] for label, each in rounds.items()}

    def start(self, block: _Block, behind: _Running | None = None) -> _Running:
        driver = api()
        ahead = behind.block if behind else block
        with self.steward.watch(ahead.label, ahead.launches):
            start, end = (checked(driver.cuEventCreate(0)) for _ in range(2))
            checked(driver.cuEventRecord(start, self.stream))
            block.replay()
            checked(driver.cuEventRecord(end, self.stream))
        return _Running(block, start, end)

    def finish(self, running: _Running) -> float:
        """Microseconds a launch."""
        driver, block = api(), running.block
        with self.steward.watch(block.label, block.launches):
            checked(driver.cuEventSynchronize(running.end))
            milliseconds = float(checked(driver.cuEventElapsedTime(running.start, running.end)))
        for event in (running.start, running.end):
            driver.cuEventDestroy(event)
        return max(milliseconds * 1000, 1) / block.launches
