"""Rewrites of a graph, given as steps by their outputs, that bring work within reach of the epilogue."""

from dataclasses import replace

from vibegemm.kernels.specs import Spec, Step, graph
from vibegemm.kernels.specs.operations import OPERATIONS, Value
from vibegemm.kernels.specs.sizes import same

Steps = dict[str, Step]


def with_scales_moved(spec: Spec, steps: Steps) -> Steps:
    """An operand's factor that is constant along K costs nothing behind the product, and is not rounded."""
    moved = dict(steps)
    for product in (step for step in steps.values() if step.operation.name == "gemm"):
        dtype = spec.multiplied_as(product)
        for side, operand in enumerate(product.names):
            if not (found := _matrix_and_scale(spec, steps.get(operand), dtype)):
                continue
            matrix, scale = found
            unscaled = f"_{product.output}_unscaled{side}"
            if side and isinstance(scale, str) and len(shape := spec.values[scale].shape) > 1:
                # B's rows are the product's columns.
                across = {"shape": (*shape[:-2], 1, shape[-2])}
                turned = Step(OPERATIONS["reshape"], (scale,), f"{unscaled}_factor", across, product.place)
                moved[turned.output], scale = turned, turned.output
            moved[product.output] = replace(steps[operand], inputs=(unscaled, scale), output=product.output)
            inputs = (product.inputs[0], matrix) if side else (matrix, product.inputs[1])
            moved[unscaled] = product = replace(product, inputs=inputs, output=unscaled)
    return _needed(spec, moved)


def _matrix_and_scale(spec: Spec, step: Step | None, dtype: str) -> tuple[str, str | float] | None:
    if step is None or step.operation.name not in ("mul", "div"):
        return None
    for matrix, scale in (step.inputs, step.inputs[::-1])[: 2 if step.operation.name == "mul" else 1]:
        is_constant_along_k = not isinstance(scale, str) or spec.values[scale].shape[-1:] in ((), (1,))
        is_operand = matrix in spec.inputs and spec.values[matrix] == Value(
            spec.values[step.output].shape, dtype
        )
        if is_constant_along_k and is_operand:
            return str(matrix), scale
    return None


def with_products_split(spec: Spec, steps: Steps) -> Steps:
    """Slices of a product's columns become products with slices of B's rows, as packed gates call for."""
    values = graph.infer(steps.values(), spec.values)
    follows: set[str] = set()
    for name, step in steps.items():
        if step.operation.name == "gemm" or (
            step.operation.kind == "elementwise" and follows & {*step.names}
        ):
            follows.add(name)
    split = dict(steps)

    def sliced(name: str | float, cut: Step, output: str = "", axis: int = -1) -> str | float:
        if not isinstance(name, str) or (axis == -1 and values[name].shape[-1:] in ((), (1,))):
            return name
        output = output or f"_{cut.output}_{'columns' if axis == -1 else 'rows'}_of_{name}"
        if output in split and output != cut.output:
            return output
        if name not in follows:
            split[output] = replace(
                cut, inputs=(name,), output=output, attributes={**cut.attributes, "axis": axis}
            )
        elif (step := steps[name]).operation.name == "gemm":
            split[output] = replace(
                step, inputs=(step.inputs[0], sliced(step.inputs[1], cut, axis=-2)), output=output
            )
        else:
            split[output] = replace(
                step, inputs=tuple(sliced(each, cut) for each in step.inputs), output=output
            )
        return output

    for name, step in steps.items():
        is_cut = step.operation.name == "slice" and step.inputs[0] in follows
        if is_cut and step.attributes["axis"] in (-1, len(values[name].shape) - 1):
            sliced(step.inputs[0], step, name)
    return _needed(spec, split)


def with_reshapes_moved(spec: Spec, steps: Steps) -> Steps:
    """Regrouping A's leading axes, as `x.view(-1, K)` does, needs no copy behind the product."""
    values, moved = graph.infer(steps.values(), spec.values), dict(steps)
    for product in (step for step in steps.values() if step.operation.name == "gemm"):
        a, b = product.names
        if a not in steps or steps[a].operation.name != "reshape" or len(values[b].shape) != 2:
            continue
        source = steps[a].inputs[0]
        tensor = spec.tensors[str(source)] if source in spec.inputs else None
        if (
            tensor
            and tensor.layout == "row"
            and tensor.shape[1:]
            and same(tensor.shape[-1], values[a].shape[-1])
        ):
            plain = replace(product, inputs=(source, b), output=f"_{product.output}_ungrouped")
            shape = {"shape": values[product.output].shape}
            moved[plain.output] = plain
            moved[product.output] = replace(
                steps[a], inputs=(plain.output,), output=product.output, attributes=shape
            )
    return _needed(spec, moved)


def _needed(spec: Spec, steps: Steps) -> Steps:
    return {step.output: step for step in graph.needed(steps, spec.outputs)}
