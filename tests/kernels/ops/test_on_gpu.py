"""What only a GPU shows: many shapes, huge offsets, streams, graphs, threads and Inductor."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.torch_devices import assert_gemm, normal

from vibegemm.kernels import ops
from vibegemm.kernels.family.config import Config

pytestmark = pytest.mark.gpu

SPLIT_K = Config(
    mma="wgmma", load="tma", swizzle=True, stages=4, schedule="cooperative", splits=8, dependent_launch=True
)


def random_view(draw, batch, rows, columns, dtype):
    """A view in a larger tensor, which is returned too."""
    turned = draw.random() < 0.15
    outer, inner = (columns, rows) if turned else (rows, columns)
    offset, padding = draw.choice([(0, 0)] * 5 + [(8, 16), (0, 128), (0, 3), (1, 7)])
    whole = normal("cuda", *batch, outer, offset + inner + padding, dtype=dtype)
    view = whole[..., offset : offset + inner]
    return view.mT if turned else view, whole


def random_case(seed):
    draw = random.Random(seed)
    dtype = draw.choice([torch.bfloat16, torch.float16])
    batch = (draw.randint(1, 5),) if draw.random() < 0.1 else ()
    m, n, k = (round(most ** draw.random()) for most in (4096, 8192, 8192))
    if draw.random() < 0.7:
        n, k = -(-n // 8) * 8, -(-k // 8) * 8
    (a, _), (b, _), (c, _), (out, canvas) = (
        random_view(draw, batch, *sizes, dtype) for sizes in ((m, k), (n, k), (m, n), (m, n))
    )
    options = {"alpha": 0.5, "beta": -1.5} if draw.random() < 0.15 else {}
    c = c if options else None
    canvas.fill_(7)
    try:
        result = ops.gemm(a, b, c, **options, out=draw.choice([None, out]))
        assert_gemm(result, a, b, c, **options)
        out.fill_(7)
        assert (canvas == 7).all(), "it wrote outside out"
    except Exception as error:
        return f"seed {seed}, {batch} {m}x{n}x{k} {dtype} {a.stride()} {b.stride()} {out.stride()}: {error!r}"


@pytest.mark.parametrize("hundred", range(5))
def test_random_shapes_strides_and_dtypes(hundred):
    # Threads compile in parallel, and each makes its first call with no context.
    with ThreadPoolExecutor(16) as threads:
        faults = [
            fault for fault in threads.map(random_case, range(100 * hundred, 100 * hundred + 100)) if fault
        ]
    assert not faults, "\n".join(faults)


def test_offsets_are_64_bit():
    a, b = normal("cuda", 65537, 64), normal("cuda", 32768, 64)
    result = ops.gemm(a, b)
    for rows in (slice(0, 130), slice(32700, 32900), slice(-130, None)):
        assert_gemm(result[rows], a[rows], b)


def test_split_k_on_two_streams_at_once():
    split = ops.from_spec("gemm", SPLIT_K)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    operands = [(normal("cuda", 128, 32768), normal("cuda", 128, 32768)) for _ in streams]
    expected = [split(a, b) for a, b in operands]
    torch.cuda.synchronize()
    results = []
    for _ in range(200):
        for stream, (a, b) in zip(streams, operands, strict=True):
            with torch.cuda.stream(stream):
                results.append(split(a, b))
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected[index % 2]) for index, result in enumerate(results))
    assert_gemm(expected[0], *operands[0])


def test_graphs_survive_larger_shapes_and_replay_side_by_side():
    split = ops.from_spec("gemm", SPLIT_K)
    captured = []
    for _ in range(2):
        # The first capture also compiles and loads the kernel.
        a, b = (normal("cuda", 64, 16384, dtype=torch.float16) for _ in range(2))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = [split(a, b) for _ in range(20)]
        captured.append((graph, torch.cuda.Stream(), a, b, results))
    large = normal("cuda", 2048, 4096, dtype=torch.float16)
    assert_gemm(split(large, large), large, large)
    for _, _, a, _, _ in captured:
        a.normal_()
    torch.cuda.synchronize()
    for graph, stream, *_ in captured * 10:
        with torch.cuda.stream(stream):
            graph.replay()
    torch.cuda.synchronize()
    for _, _, a, b, results in captured:
        assert_gemm(results[0], a, b)
        assert all(torch.equal(result, split(a, b)) for result in results)


def test_each_call_sees_the_results_of_the_last():
    """Dependent launch starts a kernel early, and the allocator hands the same memory straight back."""
    shift = torch.eye(1024, device="cuda").roll(1, 0).bfloat16()
    for m in (16, 2048):
        start = normal("cuda", m, 1024)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            x = start
            for _ in range(50):
                x = ops.gemm(x, shift)
        graph.replay()
        assert torch.equal(x, start.roll(50, 1))


def test_first_call_on_a_new_thread():
    a, b = normal("cuda", 16, 256), normal("cuda", 256, 256)
    out = ops.gemm(a, b).zero_()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(ops.gemm, a, b, out=out).result()
    assert_gemm(out, a, b)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    a, b = normal("cuda:1", 16, 256), normal("cuda:1", 256, 256)
    assert_gemm(ops.gemm(a, b), a, b)
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_trains_under_inductor(mode):
    split = ops.from_spec("gemm", SPLIT_K)
    function = torch.compile(
        lambda a, b: (ops.gemm(a, b), split(a.detach(), b.detach())), fullgraph=True, mode=mode
    )
    for _ in range(3):
        torch.compiler.cudagraph_mark_step_begin()
        a, b = normal("cuda", 256, 1024).requires_grad_(), normal("cuda", 512, 1024).requires_grad_()
        upstream = normal("cuda", 256, 512)
        result, constant = function(a, b)
        assert_gemm(result.detach(), a.detach(), b.detach())
        assert_gemm(constant.detach(), a.detach(), b.detach())
        result.backward(upstream)
        assert_gemm(a.grad, upstream, b.detach().T)
        assert_gemm(b.grad, upstream.T, a.detach().T)
