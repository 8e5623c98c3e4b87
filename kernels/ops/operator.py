"""A spec as a function of PyTorch tensors: a custom op where PyTorch is watching, and direct elsewhere."""

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import _C, Tensor
from torch.compiler import is_dynamo_compiling

from vibegemm.kernels.errors import InputError
from vibegemm.kernels.ops.calls import Call, Tensors, allocate, prepare
from vibegemm.kernels.ops.layouts import Binding, torch_dtype
from vibegemm.kernels.registry.dispatch import dispatch
from vibegemm.kernels.registry.kernel import Kernel, Request
from vibegemm.kernels.specs import Spec, load_spec
from vibegemm.kernels.specs.model import SIXTEEN_BIT

NAMESPACE = "vibegemm"
_MOST_CALLS_KEPT = 8192
_PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
_FLOATS = {torch_dtype(name): name for name in (*SIXTEEN_BIT, "fp32")}


def follow_dtypes(spec: Spec, inputs: Tensors) -> Spec:
    """The spec in the 16-bit dtype of its first such input. What no product reads may be any float."""
    given = {name: _FLOATS.get(each.dtype) for name, each in zip(spec.inputs, inputs, strict=True)}
    first = next((name for name in spec.inputs if spec.tensors[name].dtype in SIXTEEN_BIT), None)
    if first is None:
        return spec
    if given[first] not in SIXTEEN_BIT:
        raise InputError(
            f"{spec.variant_id} needs {first} in torch.bfloat16 or torch.float16, "
            f"not {inputs[spec.inputs.index(first)].dtype}. Convert it with .to()."
        )
    return _retyped(spec, given[first], tuple(given.values()))


@lru_cache(maxsize=256)
def _retyped(spec: Spec, dtype: str, given: tuple[str | None, ...]) -> Spec:
    spec = load_spec(spec.text, dtype)
    operands = {name for step in spec.steps if step.operation.kind == "product" for name in step.names}
    changes = {
        name: {"dtype": each}
        for name, each in zip(spec.inputs, given, strict=True)
        if each and name not in operands and spec.tensors[name].dtype == dtype != each
    }
    return spec.with_tensors(changes) if changes else spec


class Operator:
    """Takes the spec's inputs and then its scalars, by position or by name, and returns its outputs.

    `adapt` gives the form of the spec that suits a call's inputs, and `choose` the kernel for a request.
    `backward(context, *gradients)` finds the inputs in `context.saved_tensors` and the scalars in
    `context.scalars`, and returns a gradient for each input. An input named `in_place` may be the output too.
    """

    def __init__(
        self,
        spec: Spec,
        name: str | None = None,
        *,
        adapt: Callable[[Spec, Tensors], Spec] = follow_dtypes,
        choose: Callable[[Request], Kernel] = dispatch,
        backward: Callable[..., Sequence[Tensor | None]] | None = None,
        in_place: Collection[str] = (),
    ) -> None:
        self.spec, self.choose, self.in_place = spec, choose, in_place
        self.__name__ = name or spec.variant_id
        self._adapt, self._backward = adapt, backward
        self._inputs, self._defaults, self._output_count = spec.inputs, dict(spec.scalars), len(spec.outputs)
        self._calls: dict[Hashable, Call] = {}
        self._custom_op = self._register()

    def __repr__(self) -> str:
        scalars = (f"{name}={value}" for name, value in self._defaults.items())
        return f"{self.__name__}({', '.join([*self._inputs, *scalars])}, *, out=None)"

    def __call__(self, *positional: Any, out: Any = None, **named: Any) -> Any:
        count = len(self._inputs)
        if len(positional) == count and not named:
            return self.apply(positional, tuple(self._defaults.values()), out)
        names = [*self._inputs, *self._defaults]
        values = {**self._defaults, **dict(zip(names, positional, strict=False)), **named}
        repeated = [name for name in names[: len(positional)] if name in named]
        if set(values) != set(names) or len(positional) > len(names) or repeated:
            given = ", ".join([f"{len(positional)} by position", *named])
            raise TypeError(f"{self.__name__} takes {', '.join(names)} and out, and was given {given}.")
        ordered = tuple(values[name] for name in names)
        return self.apply(ordered[:count], ordered[count:], out)

    def apply(self, inputs: tuple[Tensor, ...], scalars: tuple[float, ...] = (), out: Any = None) -> Any:
        """The call, with its arguments already in the spec's order."""
        tensors = inputs if out is None else inputs + self._outputs(out)
        if is_dynamo_compiling() or _is_watched(tensors):
            return self._through_pytorch(tensors, scalars)
        results = self.run(tensors, scalars)
        if out is not None:
            _C._increment_version(results)
        return results[0] if self._output_count == 1 else tuple(results)

    def run(self, tensors: Tensors, scalars: Sequence[float]) -> Tensors:
        """Launch on plain tensors: the inputs, followed by the outputs unless they are to be allocated."""
        addresses: list[int] = []
        signature: list[Hashable] = []
        for tensor in tensors:
            addresses.append(address := tensor.data_ptr())
            signature += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address & 15
        call = self._calls.get(key := tuple(signature))
        if call is None:
            if len(self._calls) >= _MOST_CALLS_KEPT:
                self._calls.clear()
            call = self._calls[key] = prepare(self, tensors, len(self._inputs))
        return call(tensors, addresses, scalars)

    def spec_for(self, inputs: Tensors) -> Spec:
        return self._adapt(self.spec, inputs)

    def _outputs(self, out: Any) -> tuple[Tensor, ...]:
        outputs = tuple(out) if isinstance(out, (tuple, list)) else (out,)
        if len(outputs) != self._output_count:
            raise InputError(f"{self.__name__} has {self._output_count} outputs, and out has {len(outputs)}.")
        return outputs

    def _through_pytorch(self, tensors: tuple[Tensor, ...], scalars: tuple[float, ...]) -> Any:
        for position, tensor in enumerate(tensors):
            if not isinstance(tensor, Tensor):
                name = self._inputs[position] if position < len(self._inputs) else "out"
                raise TypeError(f"{self.__name__} needs a tensor as {name}, not {type(tensor).__name__}.")
        inputs, outputs = tensors[: len(self._inputs)], tensors[len(self._inputs) :]
        results = self._custom_op(*inputs, *scalars)
        if not outputs:
            return results
        for output, result in zip(outputs, self._outputs(results), strict=True):
            if output.shape != result.shape or output.dtype != result.dtype:
                raise InputError(f"out must be {result.dtype} with the shape {list(result.shape)}.")
            output.copy_(result)
        return outputs[0] if self._output_count == 1 else outputs

    def _register(self) -> Any:
        count = len(self._inputs)

        def returned(results: Tensors) -> Any:
            return results[0] if self._output_count == 1 else tuple(results)

        def real(*arguments: Any) -> Any:
            return returned(self.run(arguments[:count], arguments[count:]))

        def fake(*arguments: Any) -> Any:
            binding = Binding.of(self.spec_for(arguments[:count]), arguments[:count])
            return returned(
                [allocate(binding.layout(name), arguments[0].device) for name in self.spec.outputs]
            )

        def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
            if self._backward:
                ctx.save_for_backward(*inputs[:count])
                ctx.scalars = inputs[count:]

        def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
            if self._backward is None:
                raise NotImplementedError(
                    f"{self.__name__} has no gradient. Call it under torch.no_grad() or "
                    "torch.inference_mode(), or train with ops.gemm and PyTorch's own operations."
                )
            return (*self._backward(context, *gradients), *[None] * len(self._defaults))

        parameters = [f"Tensor input{index}" for index in range(count)]
        parameters += [f"float scalar{index}" for index in range(len(self._defaults))]
        results = "Tensor" if self._output_count == 1 else f"({', '.join(['Tensor'] * self._output_count)})"
        definition = torch.library.custom_op(
            f"{NAMESPACE}::{self.__name__}",
            real,
            mutates_args=(),
            schema=f"({', '.join(parameters)}) -> {results}",
        )
        definition.register_fake(fake)
        definition.register_autograd(backward, setup_context=save)
        return getattr(getattr(torch.ops, NAMESPACE), self.__name__).default


def _is_watched(tensors: Tensors) -> bool:
    """Whether autograd, a tracer, a mode or a subclass must see the call, at several times the cost."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or (tensor.requires_grad and _C.is_grad_enabled()):
            return True
    return bool(
        _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
    )
