"""Patch groups: the connected parts of a variant's extra work, and where each is best done."""

from collections.abc import Iterable
from dataclasses import dataclass

from vibegemm.kernels.family.config import Config
from vibegemm.kernels.family.specialists import specialist_of
from vibegemm.kernels.patches.variant import Variant, variant_of
from vibegemm.kernels.specs import Spec, Step
from vibegemm.kernels.specs.sizes import show

MOVEMENT, ACCUMULATION, EPILOGUE = "mainloop_input_movement", "mma_accumulation_loop", "epilogue"
APPENDED = "appended_kernels"

_PARTIAL_SUMS = (
    "The sums are partial here, so only linear work is right, and it would repeat for each K block."
)
_NO_SUMS = "No sums exist yet. Only a load that the epilogue needs later could start here."


@dataclass(frozen=True)
class Group:
    name: str
    operations: tuple[str, ...]
    placement: str
    """The region that the generated patch uses."""
    summary: str
    ranking: tuple[tuple[str, str], ...]
    """The three regions, best first, each with the reason."""


def groups_of(spec: Spec, config: Config) -> list[Group]:
    """In the order in which their work happens. Raises `InfeasibleError` if no patch is known."""
    if spec.is_plain or specialist_of(spec):
        ranking = tuple(
            (region, "The family's kernel for it may change every region.")
            for region in (EPILOGUE, ACCUMULATION, MOVEMENT)
        )
        return [Group("whole", _described(spec.steps), EPILOGUE, "It is patched in as one piece.", ranking)]
    variant = variant_of(spec, config)
    found = [_operand(variant, name) for name in variant.fusion.computed_operands]
    if len(variant.program.products) > 1:
        found.append(_paired(variant))
    found.append(_epilogue(variant))
    return [*found, _after(variant)] if variant.around.after else found


def _described(steps: Iterable[Step]) -> tuple[str, ...]:
    return tuple(
        f"{step.output} = {step.operation.name}({', '.join(map(str, step.inputs))})" for step in steps
    )


def _steps(variant: Variant, names: Iterable[str]) -> tuple[str, ...]:
    wanted = set(names)
    return _described(step for name, step in variant.program.steps.items() if name in wanted)


def _operand(variant: Variant, name: str) -> Group:
    return Group(
        f"operand_{name}",
        _steps(variant, variant.program.upstream(name)),
        APPENDED,
        f"Not fused: the proposal adds a second kernel, which writes {name} once before the GEMM. In the "
        "mainloop the work would repeat for every tile that reads the operand.",
        (
            (
                MOVEMENT,
                "Operands pass here. It must go through registers, which rules out asynchronous copies.",
            ),
            (
                ACCUMULATION,
                "Fragments could be changed in registers, at the cost of stalling the multiplies.",
            ),
            (EPILOGUE, "Too late: the work is not a factor that is constant along K."),
        ),
    )


def _paired(variant: Variant) -> Group:
    return Group(
        "paired_products",
        _described(variant.program.products),
        MOVEMENT,
        "The weights lie side by side in B's tile, so that A is read once and a thread sums the same "
        "element of each product. A tile then covers fewer output columns.",
        (
            (MOVEMENT, "Loading a part of the tile from each weight leaves the multiplies as they are."),
            (ACCUMULATION, "A second set of accumulators and multiplies also works, but reads A twice."),
            (EPILOGUE, "Too late: the other products need a K loop."),
        ),
    )


def _epilogue(variant: Variant) -> Group:
    fusion = variant.fusion
    reads = [f"{load.buffer.name}{show(load.buffer.shape)}" for load in variant.loads]
    writes = [f"{store.buffer.name}{show(store.buffer.shape)}" for store in variant.stores]
    summary = f"Fused. It writes {', '.join(writes)}" + (f" and reads {', '.join(reads)}." if reads else ".")
    if not all(store.is_matrix or store.is_reduced or store.span for store in variant.stores):
        summary += " The store is permuted: an output's rows are not the product's."
    if fusion.row_reductions:
        summary += " The blocks of a row trade partial results, so the launch is cooperative."
    if len(variant.around.before) > len(fusion.computed_operands):
        summary += " A second kernel first works out the reductions of inputs that it needs."
    return Group(
        "epilogue",
        _steps(variant, (*fusion.in_epilogue, *(step.output for step in fusion.side_steps))),
        EPILOGUE,
        summary,
        (
            (EPILOGUE, "The sums are complete and still in registers, so the work costs no extra traffic."),
            (ACCUMULATION, _PARTIAL_SUMS),
            (MOVEMENT, _NO_SUMS),
        ),
    )


def _after(variant: Variant) -> Group:
    fusion, program = variant.fusion, variant.program
    names = program.upstream(*(kernel.value for kernel in variant.around.after))
    earlier = program.upstream(*fusion.handed_on)
    reason = next(iter(fusion.deferred.values()), "it does not depend on the product")
    return Group(
        "after_gemm",
        _steps(variant, names - earlier),
        APPENDED,
        f"Not fused, because {reason}. The proposal adds a second kernel, which reads FP32 sums.",
        (
            (EPILOGUE, "The nearest place to fuse it, if threads first exchange what they hold."),
            (ACCUMULATION, _PARTIAL_SUMS),
            (MOVEMENT, _NO_SUMS),
        ),
    )
