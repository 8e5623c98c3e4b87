"""`setmaxnreg`. A warpgroup that asks for more registers than its block can spare waits for ever."""

import numpy as np

from vibegemm.sandbox.interpreter.decoding import Gate, Instruction, Steps, decodes
from vibegemm.sandbox.interpreter.threads import WARP, Lanes
from vibegemm.sandbox.interpreter.wave import Wave


class _Pool:
    """Registers are counted for one lane of each warp."""

    def __init__(self, wave: Wave) -> None:
        self.wave = wave
        self.initial = wave.geometry.exists[::WARP] * (wave.adjustable_registers or 0)
        self.held = self.initial.copy()

    def spare(self, warp: int) -> int:
        count = self.wave.geometry.stride // WARP
        block = slice(warp - warp % count, warp - warp % count + count)
        running = ~self.wave.exited.reshape(-1, WARP)[block].all(axis=1)
        return int(self.initial[block].sum() - self.held[block][running].sum())


@decodes("setmaxnreg.inc.sync.aligned.u32", "setmaxnreg.dec.sync.aligned.u32")
def _set_registers(instruction: Instruction) -> Steps:
    wanted = instruction.constant(instruction.operands[0])

    def passes(wave: Wave, lanes: Lanes) -> Lanes | None:
        if wave.adjustable_registers is None:
            return lanes
        pool = wave.state(_Pool)
        for warp in lanes.warps.tolist():
            if wanted <= pool.held[warp] or wanted - pool.held[warp] <= pool.spare(warp):
                pool.held[warp] = wanted
        return lanes.where(np.repeat(pool.held == wanted, WARP))

    def explain(wave: Wave, lanes: Lanes) -> str:
        start = f"the block's threads started with {wave.adjustable_registers} each"
        return f"waits in setmaxnreg for {wanted} registers, but {start}, and the others give up too few"

    return [Gate(passes, explain)]
