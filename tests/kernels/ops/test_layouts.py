import random

import torch

from vibegemm.kernels.ops.layouts import Binding
from vibegemm.kernels.specs import load_spec


def random_view(draw, storage):
    """Of distinct values, so that a view which reads the wrong ones shows."""
    tensor = storage[draw.randrange(9) :][: 6**3].view(6, 6, 6)
    for _ in range(draw.randrange(4)):
        axis = draw.randrange(tensor.dim())
        tensor = draw.choice(
            [
                tensor.transpose(axis, -1),
                tensor.narrow(axis, 0, draw.randint(1, tensor.shape[axis])),
                tensor[..., ::2],
                tensor.select(axis, 0) if tensor.dim() > 1 else tensor,
                tensor.narrow(axis, 0, 1).expand_as(tensor),
            ]
        )
    return tensor


def test_a_view_reads_what_its_tensor_holds():
    draw, storage, served = random.Random(0), torch.arange(256).bfloat16(), {"row": 0, "column": 0}
    for _ in range(400):
        a = random_view(draw, storage)
        binding = Binding.of(load_spec("gemm"), (a, torch.empty(3, a.shape[-1], dtype=a.dtype)))
        assert binding.layout("D")[0] == (*a.shape[:-1], 3)
        assert binding.view("A", torch.empty_strided(*binding.layout("A")[:2], dtype=a.dtype)) is not None
        for layout in served:
            if view := binding.view("A", a, layout):
                served[layout] += 1
                read = storage.as_strided(view.shape, view.strides, a.storage_offset())
                assert torch.equal(read if layout == "row" else read.T, a.reshape(-1, a.shape[-1]))
                assert view.strides[-1] == 1 and view.pitch >= view.shape[-1]
                assert a.data_ptr() % view.alignment == 0
    assert min(served.values()) > 20
