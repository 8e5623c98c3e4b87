"""A variant's operands and outputs as the matrices that a backbone reads and writes."""

from collections.abc import Sequence
from dataclasses import replace

from vibegemm.kernels.family.layout import require
from vibegemm.kernels.family.product import Matrix, Product, factor
from vibegemm.kernels.patches.fusion import Fusion
from vibegemm.kernels.patches.row_kernels import operand_buffer
from vibegemm.kernels.patches.stores import Store
from vibegemm.kernels.specs.sizes import Size


def product_for(fusion: Fusion, stores: Sequence[Store]) -> Product:
    program, tensors = fusion.program, fusion.program.spec.tensors
    a = _operand(fusion, program.products[0].names[0], program.m)
    weights = tuple(_operand(fusion, step.names[1], program.n) for step in program.products)
    # The backbone sizes its staging for the first value that can pass through it.
    output = max(stores, key=lambda store: store.can_be_staged).matrix
    matrices = [a, *weights, *(store.matrix for store in stores if store.is_matrix)]
    # Axes that are folded into one, such as batch and sequence, must follow each other in memory.
    folded = tuple(
        f"{name}.stride{axis} == {factor(size)} * {name}.stride{axis + 1}"
        for name in dict.fromkeys(matrix.name for matrix in matrices if not matrix.is_workspace)
        for axis, size in enumerate(tensors[name].shape[1:-1])
        if program.batch == 1
    )
    return Product(
        a,
        weights,
        output,
        factor(program.batch),
        factor(program.m),
        factor(program.n),
        factor(program.k),
        folded,
    )


def _operand(fusion: Fusion, name: str, rows: Size) -> Matrix:
    program, spec = fusion.program, fusion.program.spec
    if name in fusion.computed_operands:
        return operand_buffer(program, name).matrix(rows, program.k, batched=program.batch != 1)
    if name in spec.inputs:
        folds = len(spec.tensors[name].shape) > 2 and program.batch == 1
        require(
            spec.tensors[name].layout == "row" or not folds,
            f"{name} has leading axes, so it must be row-major",
        )
        return Matrix.of(spec, name, factor(rows), factor(program.k))
    window = program.steps[name]
    whole = Matrix.of(spec, window.names[0], factor(rows), factor(program.k))
    start, step = factor(window.attributes["start"]), window.attributes["step"]
    return replace(whole, offset=f"{start} * {whole.pitch}", pitch=whole.pitch + f" * {step}" * (step > 1))
