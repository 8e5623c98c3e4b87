"""A spec as a kernel will compute it: simple operations around products that share a first operand."""

from functools import cached_property, lru_cache

from vibegemm.kernels.family.extension import InfeasibleError
from vibegemm.kernels.family.layout import require
from vibegemm.kernels.patches.indices import BATCH, COLUMN, ROW, Position
from vibegemm.kernels.patches.rewrites import (
    Steps,
    with_products_split,
    with_reshapes_moved,
    with_scales_moved,
)
from vibegemm.kernels.specs import Spec, graph
from vibegemm.kernels.specs.model import SIXTEEN_BIT
from vibegemm.kernels.specs.sizes import Shape, product, same_shape

MAX_PRODUCTS = 4


class Program:
    """Making one raises `InfeasibleError` unless one pass over K can sum all its products."""

    def __init__(self, spec: Spec, steps: Steps) -> None:
        self.spec, self.steps = spec, steps
        self.values = graph.infer(steps.values(), spec.values)
        self.products = [step for step in steps.values() if step.operation.name == "gemm"]
        self.sums = [step.output for step in self.products]
        require(self.products, "the spec has no gemm operation")
        require(len(self.products) <= MAX_PRODUCTS, f"one kernel computes at most {MAX_PRODUCTS} products")
        a, b = self.products[0].names
        for step in self.products:
            require(
                step.names[0] == a
                and same_shape(self.shape(step.names[1]), self.shape(b))
                and self.upstream(*step.names).isdisjoint(self.sums),
                f"{step.place} is a second GEMM. The products of one kernel share their first operand and "
                "their shape, so make two specs of this one, or pack unequal weights into one and slice it",
            )
        self.dtype = spec.core.dtype
        dtypes = (self.dtype, *(spec.tensors[name].dtype for name in spec.outputs), "bf16")
        self.staged_dtype = next(each for each in dtypes if each in SIXTEEN_BIT)
        """Of the outputs that can pass through shared memory."""
        *batches, self.n, self.k = self.shape(b)
        self.batch, self.m = product(batches), product(self.shape(a)[len(batches) : -1])

    @property
    def origin(self) -> tuple[Position, Shape]:
        """A product as a batch of matrices: the position of an element, and the shape."""
        return (BATCH, ROW, COLUMN), (self.batch, self.m, self.n)

    @cached_property
    def operands(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for step in self.products for name in step.names))

    def is_window(self, operand: str) -> bool:
        """Whether it is some of the rows of an input, which a mainloop may read in place."""
        step = self.steps.get(operand)
        if step is None or step.operation.name != "slice" or step.inputs[0] not in self.spec.inputs:
            return False
        tensor = self.spec.tensors[step.names[0]]
        return tensor.layout == "row" and len(tensor.shape) == 2 and step.attributes["axis"] in (0, -2)

    def shape(self, name: str) -> Shape:
        return self.values[name].shape

    def upstream(self, *names: str) -> set[str]:
        """The results that these values need, themselves among them."""
        return {step.output for step in graph.needed(self.steps, names)}


@lru_cache(maxsize=256)
def program_of(spec: Spec) -> Program:
    for step in spec.primitives:
        is_known = step.operation.name == "gemm" or step.operation.kind not in ("special", "product")
        require(is_known, f"no patch is known for the operation {step.operation.name}")
    steps = with_scales_moved(spec, {step.output: step for step in spec.primitives})
    try:
        return Program(spec, with_reshapes_moved(spec, with_products_split(spec, steps)))
    except InfeasibleError:
        return Program(spec, with_reshapes_moved(spec, steps))
