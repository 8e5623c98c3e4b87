"""Running a wave. Threads at the same block run as one vector, and the earliest block runs first."""

import time

import numpy as np

from vibegemm.sandbox.interpreter.decoding import Instruction
from vibegemm.sandbox.interpreter.errors import Fault, OutOfTime, ThreadFault
from vibegemm.sandbox.interpreter.program import Block, Program
from vibegemm.sandbox.interpreter.threads import Lanes
from vibegemm.sandbox.interpreter.wave import Wave

_PATIENCE = 128
"""Rounds of polling and timing out in which nothing changes, before a wave counts as stuck."""
_Groups = dict[Block, Lanes]


def _join(groups: _Groups, block: Block, lanes: Lanes) -> None:
    groups[block] = Lanes(groups[block].mask | lanes.mask) if block in groups else lanes


def _line(instruction: Instruction | None) -> int | None:
    return next(iter(instruction.statement.lines), None) if instruction else None


def _place(instruction: Instruction) -> str:
    line, *callers = instruction.statement.lines or ("unknown",)
    return f"line {line}" + "".join(f", called from line {caller}" for caller in callers[-2:])


class Scheduler:
    def __init__(self, program: Program, wave: Wave) -> None:
        self.wave = wave
        self._blanks = list(wave.registers)
        self._ready: _Groups = {program.blocks[0]: Lanes(wave.geometry.exists)}
        self._waiting: _Groups = {}
        self._resting: _Groups = {}
        self._polled_at: Instruction | None = None

    @property
    def resident_blocks(self) -> int:
        geometry = self.wave.geometry
        clusters = self.wave.exited.reshape(-1, geometry.cluster_size * geometry.stride)
        return int(np.count_nonzero(~clusters.all(axis=1))) * geometry.cluster_size

    def run(self) -> bool:
        """Run until all threads have exited, which gives True, or until only another wave could help."""
        wave, patience, progress = self.wave, _PATIENCE, -1
        wave.order.enter(wave.geometry, wave.clocks)
        while True:
            while self._ready:
                block = min(self._ready, key=lambda block: block.position)
                self._enter(block, self._ready.pop(block))
            if not self._waiting and not self._resting:
                wave.finish()
                return True
            # Asynchronous work completes only now, when no thread can go on without it.
            if self._retry() or sum(complete() for complete in wave.when_idle.values()):
                continue
            patience = patience - 1 if progress == wave.device.progress else _PATIENCE
            progress = wave.device.progress
            if not patience:
                return False
            self._ready, self._resting = self._resting, {}
            wave.timing_out = patience < _PATIENCE
            self._retry()
            wave.timing_out = False

    def deadlock(self) -> Fault:
        """Who waits for what, in the first block that is stuck."""
        geometry = self.wave.geometry
        block = geometry.block[np.argmin(self.wave.exited)]
        nearby = geometry.block // geometry.cluster_size == block // geometry.cluster_size
        reports, lines = [], []
        for place, group in [*self._waiting.items(), *self._resting.items()]:
            lanes = group.where(geometry.block == block) or group.where(nearby)
            is_waiting = self._waiting.get(place) is group
            instruction = place.first if is_waiting else self._polled_at
            if lanes is None or instruction is None:
                continue
            thread = lanes.threads[0]
            others = np.count_nonzero(geometry.block[lanes.threads] == geometry.block[thread]) - 1
            who = geometry.name(thread).capitalize() + (f", with {others} more," if others else "")
            reason = "polls memory that no running block will change"
            if is_waiting and place.gate:
                reason = place.gate.explain(self.wave, lanes)
            reports.append(f"{who} at {_place(instruction)}, {reason}.")
            lines.append(_line(instruction))
        return Fault("deadlock", " ".join(["No thread can go on.", *reports[:6]]), next(iter(lines), None))

    def _retry(self) -> bool:
        self.wave.when_idle.clear()
        return sum(self._enter(block, self._waiting.pop(block)) for block in list(self._waiting)) > 0

    def _enter(self, block: Block, lanes: Lanes) -> bool:
        """Take the threads through the block, and say whether any got past its gate."""
        wave, instruction = self.wave, block.first
        if time.monotonic() > wave.device.deadline:
            raise OutOfTime(_line(instruction))
        try:
            if block.gate:
                if (passed := self._pass_gate(block, lanes)) is None:
                    return False
                lanes = passed
            wave.device.reached.add(block)
            kept = 0
            for other in (*self._ready, *self._waiting, *self._resting):
                kept |= other.live
            wave.kept, clocks, registers, blanks = kept, wave.clocks, wave.registers, self._blanks
            for step in block.steps:
                instruction = step.instruction
                clocks.current_lines = instruction.statement.lines
                if step.guard is None:
                    step.run(wave, lanes)
                elif guarded := lanes.where(step.guard(wave)):
                    wave.kept = kept if guarded is lanes else -1
                    step.run(wave, guarded)
                    wave.kept = kept
                # Freed at once, the memory is reused while it is still in the cache.
                for slot, bit in step.dead:
                    if not kept & bit:
                        registers[slot] = blanks[slot]
        except ThreadFault as fault:
            assert instruction is not None
            where = f"At {_place(instruction)} ({instruction.statement.opcode})"
            message = f"{where}, {wave.geometry.name(fault.thread)} {fault.deed}."
            raise Fault(fault.kind, message, _line(instruction)) from None
        self._leave(block, lanes)
        return True

    def _pass_gate(self, block: Block, lanes: Lanes) -> Lanes | None:
        assert block.gate is not None
        _join(self._waiting, block, lanes)
        lanes = self._waiting.pop(block)
        passed = block.gate.passes(self.wave, lanes)
        if passed is not lanes and (rest := lanes.where(~passed.mask) if passed else lanes):
            self._waiting[block] = rest
        return passed

    def _leave(self, block: Block, lanes: Lanes) -> None:
        wave, groups = self.wave, self._ready
        if wave.spinning:
            self._polled_at = next((step.instruction for step in block.steps if step.instruction.polls), None)
            wave.spinning, groups = False, self._resting
        if block.next is None:
            wave.exited = wave.exited | lanes.mask
            wave.device.progress += 1
            return
        staying: Lanes | None = lanes
        if block.condition and block.taken and (taken := lanes.where(block.condition(wave))):
            _join(groups, block.taken, taken)
            staying = None if taken is lanes else Lanes(lanes.mask & ~taken.mask)
        if staying:
            _join(groups, block.next, staying)
