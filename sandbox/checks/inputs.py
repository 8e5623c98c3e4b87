"""Test inputs. A tensor is drawn from a palette made here, so that a GPU needs no generator of its own."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np

from vibegemm.kernels.dtypes import DTYPES, DType
from vibegemm.kernels.expressions import evaluate
from vibegemm.kernels.specs import Spec, Step
from vibegemm.sandbox.checks import families

Distribution = Literal["exact", "normal", "positive", "tiny", "large", "wide"]
HostArray = np.ndarray[Any, Any]

PALETTE_SIZE = 2**16
_EXACT_GRAIN = 2.0**-5
_LARGEST_EXACT = 63
_SMALL_INTEGERS = (-100, 100)


@dataclass(frozen=True)
class Palette:
    """Values of a tensor's dtype, from which each element is picked on its own."""

    values: HostArray
    grain: float = 0
    """A power of two of which all are multiples, where they were made so."""


@dataclass(frozen=True)
class Draw:
    """One set of inputs in the making."""

    spec: Spec
    dimensions: Mapping[str, int]
    distribution: Distribution
    rng: np.random.Generator

    def inputs(self) -> dict[str, Palette | HostArray]:
        """For each input a palette or, where its elements depend on one another, its logical array."""
        makers: dict[str, Maker] = families.table("INPUTS")
        made: dict[str, Palette | HostArray] = {}
        for step in self.spec.steps:
            if step.operation.name in makers:
                made |= makers[step.operation.name](self, step)
        return {name: made[name] if name in made else self._plain(name) for name in self.spec.inputs}

    def scalars(self) -> dict[str, float]:
        """The defaults beside exact inputs, and otherwise other values, as FP32 holds them."""
        return {
            name: float(
                np.float32(value if self.distribution == "exact" else (value or 1) * self.rng.uniform(0.5, 2))
            )
            for name, value in self.spec.scalars.items()
        }

    def palette(self, name: str) -> Palette:
        tensor = self.spec.tensors[name]
        dtype = DTYPES[tensor.dtype]
        if tensor.range is not None:
            low, high = (
                evaluate(end, self.dimensions) if isinstance(end, str) else end for end in tensor.range
            )
        elif dtype.is_integer:
            limits = np.iinfo(dtype.numpy)
            low, high = (limits.min, limits.max) if dtype.size == 1 else _SMALL_INTEGERS
        else:
            return self._reals(name, dtype)
        if dtype.is_integer:
            integers = self.rng.integers(int(low), int(high), PALETTE_SIZE, endpoint=True)
            return Palette(integers.astype(dtype.numpy), grain=1)
        return Palette(self.rng.uniform(low, high, PALETTE_SIZE).astype(dtype.numpy))

    def _plain(self, name: str) -> Palette | HostArray:
        palette = self.palette(name)
        if not self.spec.tensors[name].ascending:
            return palette
        return np.sort(self.rng.choice(palette.values, self.spec.shape_of(name, self.dimensions)), axis=-1)

    def _reals(self, name: str, dtype: DType) -> Palette:
        terms, weights = self._products()
        # Weights shrink with K so that products stay near 1, where activations are not flat.
        narrow = dtype.size == 1
        scale = 2.0 ** -round(math.log2(terms) / 2) if name in weights and not narrow else 1.0
        short_range = any(each.dtype == "fp16" for each in self.spec.tensors.values())
        reach = 0 if name in weights or narrow else 1 if short_range else 3
        values: HostArray = self.rng.standard_normal(PALETTE_SIZE)
        grain = 0.0
        match self.distribution:
            case "exact":
                largest = min(max(math.isqrt(2 ** exact_bits(dtype) // terms), 1), _LARGEST_EXACT)
                values = self.rng.integers(-largest, largest, PALETTE_SIZE, endpoint=True) * _EXACT_GRAIN
                grain = _EXACT_GRAIN * scale
            case "positive":
                values = self.rng.random(PALETTE_SIZE)
            case "tiny":
                scale *= 2.0 ** (-10 * reach)
            case "large":
                scale *= 2.0 ** (6 * bool(reach))
            case "wide":
                values = values * self.rng.lognormal(size=PALETTE_SIZE) * 2.0 ** (6 * reach)
        limit = float(ml_dtypes.finfo(dtype.numpy).max)
        return Palette(np.clip(values * scale, -limit, limit).astype(dtype.numpy), grain)

    def _products(self) -> tuple[int, set[str]]:
        """The longest K among the spec's products, and their second operands."""
        terms, weights = 1, set()
        for step in self.spec.steps:
            if step.operation.extents:
                *_, k = step.operation.extents(step.operand_types(self.spec.values), step.attributes)
                terms = max(terms, evaluate(k, self.dimensions))
                weights.add(step.names[1])
        return terms, weights


type Maker = Callable[[Draw, Step], Mapping[str, Palette | HostArray]]
"""Makes those of a step's inputs that need care, by name."""


def exact_bits(dtype: DType) -> int:
    """A sum of whole products of this dtype is exact in any order, if their sizes add up to under 2^this."""
    return 12 if dtype.size == 1 else 23
