"""A call worked out for one set of shapes, strides and dtypes, so that repeating it costs little."""

from collections.abc import Callable, Collection, Sequence
from typing import Protocol

import torch

from vibegemm.kernels.ops.device import Device, device_at
from vibegemm.kernels.ops.layouts import Binding, Layout, span
from vibegemm.kernels.registry.kernel import Kernel, NoKernelError, Request
from vibegemm.kernels.specs import Spec

Tensors = Sequence[torch.Tensor]
type Call = Callable[[Tensors, list[int], Sequence[float]], Tensors]
"""From the inputs followed by any outputs to write, their addresses and the scalars, to the outputs."""

_PADDED_DEPTH = 64


class Callee(Protocol):
    """What a call needs of its operator."""

    in_place: Collection[str]

    def spec_for(self, inputs: Tensors) -> Spec: ...
    def choose(self, request: Request, /) -> Kernel: ...
    def run(self, tensors: Tensors, scalars: Sequence[float]) -> Tensors: ...


def allocate(layout: Layout, device: torch.device) -> torch.Tensor:
    shape, strides, dtype = layout
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def prepare(callee: Callee, tensors: Tensors, input_count: int) -> Call:
    """Check the tensors, choose a kernel, and load it."""
    inputs, place = tensors[:input_count], tensors[0].device
    binding = Binding.of(callee.spec_for(inputs), inputs)
    spec = binding.spec
    named = dict(zip((*spec.inputs, *spec.outputs), tensors, strict=False))
    for name in named.keys() & spec.outputs:
        binding.check_output(name, named[name], place)
    layouts = [binding.layout(name) for name in spec.outputs]
    if place.type == "meta" or all(0 in shape for shape, _, _ in layouts):
        return lambda tensors, *_: tensors[input_count:] or [allocate(each, place) for each in layouts]
    device = device_at(place)
    if spec.has_core and binding.dimensions.get(spec.core.k) == 0:
        return _with_zero_operands(callee, binding, place)
    route = _route(callee, binding, named, device)
    if isinstance(route, set):
        return _through_copies(callee, binding, route, place)
    if len(tensors) == input_count:
        return _direct(*route, device, layouts)
    return _unless_overlapping(callee, binding, named, _direct(*route, device, []), place)


def _route(
    callee: Callee, binding: Binding, named: dict[str, torch.Tensor], device: Device
) -> tuple[Request, Kernel] | set[str]:
    """The kernel that takes the tensors as they lie, or else the tensors that must be copied first."""
    spec = binding.spec
    views = {name: binding.view(name, tensor) for name, tensor in named.items()}
    operands = {name for step in spec.steps if step.operation.name == "gemm" for name in step.names}
    turned = {}
    for name in [name for name in spec.inputs if name in operands and views[name] is None]:
        layout = "column" if spec.tensors[name].layout == "row" else "row"
        if view := binding.view(name, named[name], layout):
            views[name], turned[name] = view, {"layout": layout}
    if copied := {name for name, view in views.items() if view is None}:
        return copied
    spec = spec.with_tensors(turned) if turned else spec
    all_views = spec.views(binding.dimensions) | {name: view for name, view in views.items() if view}
    request = Request(spec, binding.dimensions, all_views, device.architecture, device.gpu)
    try:
        kernel = callee.choose(request)
        copied = kernel.must_copy(request)
    except NoKernelError:
        if copied := set(turned) or request.irregular():
            return copied
        raise
    return copied or (request, kernel)


def _direct(request: Request, kernel: Kernel, device: Device, fresh: Sequence[Layout]) -> Call:
    enqueue, is_current, empty = device.prepare(request, kernel), device.is_current, device.empty
    spec = request.spec
    names, scalar_names, input_count = (*spec.inputs, *spec.outputs), tuple(spec.scalars), len(spec.inputs)

    def call(tensors: Tensors, addresses: list[int], scalars: Sequence[float]) -> Tensors:
        if not is_current():
            return device.within(lambda: call(tensors, addresses, scalars))
        outputs = []
        for layout in fresh:
            outputs.append(output := empty(*layout))
            addresses.append(output.data_ptr())
        # Passing `strict` to zip costs a fiftieth of the whole call.
        enqueue(dict(zip(names, addresses)), dict(zip(scalar_names, scalars)) if scalars else {})  # noqa: B905
        return outputs or tensors[input_count:]

    return call


def _through_copies(callee: Callee, binding: Binding, copied: Collection[str], place: torch.device) -> Call:
    spec = binding.spec
    layouts = [binding.layout(name) if name in copied else None for name in (*spec.inputs, *spec.outputs)]
    count = len(spec.inputs)

    def call(tensors: Tensors, _: list[int], scalars: Sequence[float]) -> Tensors:
        pairs = zip(tensors, layouts, strict=False)
        staged = [tensor if layout is None else allocate(layout, place) for tensor, layout in pairs]
        _copy(staged[:count], tensors[:count])
        results = callee.run(staged, scalars)
        _copy(tensors[count:], results)
        return tensors[count:] or results

    return call


def _copy(targets: Tensors, sources: Tensors) -> None:
    for target, source in zip(targets, sources, strict=False):
        if target is not source:
            target.copy_(source)


def _with_zero_operands(callee: Callee, binding: Binding, place: torch.device) -> Call:
    """An empty sum is that of any number of zeros, and the epilogue then runs as it always does."""
    spec = binding.spec
    padded = {**binding.dimensions, spec.core.k: _PADDED_DEPTH}
    layouts = {
        position: binding.layout(name, padded)
        for position, name in enumerate(spec.inputs)
        if binding.layout(name, padded) != binding.layout(name)
    }

    def call(tensors: Tensors, _: list[int], scalars: Sequence[float]) -> Tensors:
        zeros = {position: allocate(layout, place).zero_() for position, layout in layouts.items()}
        return callee.run([zeros.get(position, each) for position, each in enumerate(tensors)], scalars)

    return call


def _unless_overlapping(
    callee: Callee, binding: Binding, named: dict[str, torch.Tensor], direct: Call, place: torch.device
) -> Call:
    """Results that would overwrite an input while it is being read are written elsewhere first."""
    spec = binding.spec
    staged = _through_copies(callee, binding, spec.outputs, place)
    pairs = []
    for writing, output in enumerate(spec.outputs, len(spec.inputs)):
        for reading, name in enumerate(spec.inputs):
            written, read = named[output], named[name]
            alike = (read.shape, read.stride()) == (written.shape, written.stride())
            pairs.append((writing, span(written), reading, span(read), alike and name in callee.in_place))

    def call(tensors: Tensors, addresses: list[int], scalars: Sequence[float]) -> Tensors:
        for writing, written_span, reading, read_span, may_coincide in pairs:
            distance = addresses[writing] - addresses[reading]
            if -written_span < distance < read_span and (distance or not may_coincide):
                return staged(tensors, addresses, scalars)
        return direct(tensors, addresses, scalars)

    return call
