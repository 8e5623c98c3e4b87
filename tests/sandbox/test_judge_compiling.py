from functools import partial

import pytest
from support import jobs
from support.gallery import HONEST, INCLUDE, START, after, changed, task

from vibegemm.kernels.runtime.compiler import compile_cached, include_folders
from vibegemm.kernels.runtime.standard_headers import HEADERS
from vibegemm.sandbox.confinement import check_file_names, has_landlock
from vibegemm.sandbox.judge import judge
from vibegemm.sandbox.workers.pool import LocalPool

SECRET = "the_secret_word"


@pytest.fixture
def secret(tmp_path):
    path = tmp_path / "secret.h"
    path.write_text(f"#error {SECRET}\n")
    return path


def spellings(path):
    climb = "../" * len(include_folders()[0].parts)
    return [
        f'#include "{path}"',
        f"#include <{climb}{path}>",
        f'#include "crt/../{climb}{path}"',
        f'#define FILE "{path}"\n#include FILE',
        f'#inc\\\nlude "{path}"',
        f'%:include "{path}"',
        f'/*\n// */ # /* */ include "{path}"',
        f'#include_next "{path}"',
        f'#include "/proc/self/root{path}"',
    ]


def test_a_file_outside_the_headers_is_refused_however_it_is_spelled(secret):
    for text in (*spellings(secret), f'#line 1 "{secret}"', f'#if __has_include("{secret}")\n#endif'):
        report = judge().check(task(), changed(after(INCLUDE, text)))
        assert [each.kind for each in report.diagnostics] == ["forbidden_include"], text
        assert SECRET not in report.model_dump_json()


@pytest.mark.skipif(not has_landlock(), reason="needs a kernel with Landlock")
def test_landlock_alone_keeps_the_compiler_from_other_files(secret, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", jobs.PYTHONPATH)
    pool = LocalPool()
    for text in (*spellings(secret), f'#line 1 "{secret}"\nnonsense;'):
        log = pool.run(partial(jobs.compiler_log, text)).result
        assert "error" in log
        assert SECRET not in log, text
    assert "error" not in pool.run(partial(jobs.compiler_log, "#include <cuda/std/cstdint>")).result
    pool.close()


def test_ordinary_sources_are_not_mistaken_for_reads():
    check_file_names(
        '// #include "/old/path.h"\n// see #12\n  #  include <cute/tensor.hpp> // why\n#line 7\n'
    )


def test_thousands_of_errors_become_a_few_with_their_lines():
    source = changed(after(START, "\n".join(f"sum += absent; sum += missing_{i};" for i in range(2000))))
    report = judge().check(task(), source)
    first = report.diagnostics[0]
    assert "absent" in first.message
    assert "missing_0;" in source.splitlines()[first.line - 1]
    assert len({each.message for each in report.diagnostics}) == len(report.diagnostics)
    assert len(report.model_dump_json()) < 4000


@pytest.mark.parametrize(
    "fault",
    [
        'asm volatile("multiply.f32;");',
        'asm volatile("membar.gl");',
        "cuda::std::array<void, 2> nothing;",
        'static_assert(false, "no");',
    ],
)
def test_an_error_in_ptx_or_in_a_header_points_at_the_source(fault):
    source = changed(after(INCLUDE, "#include <cuda/std/array>"), after(START, fault))
    report = judge().check(task(), source)
    assert fault in source.splitlines()[report.diagnostics[0].line - 1], report


def test_the_standard_headers_of_a_source_for_nvcc_are_there():
    includes = "".join(f"#include <{name}>\n" for name in (*HEADERS, "cuda.h"))
    body = """x[0] = std::min(std::exp(x[0]), FLT_MAX) + std::uint32_t(M_PI) + uint(sizeof(CUtensorMap));
        x[1] = std::is_same_v<uint8_t, char> ? std::numeric_limits<float>::max() : -INFINITY;"""
    source = f'{includes}extern "C" __global__ void test(float* x) {{ {body} }}'
    assert "test" in compile_cached(source, task().architecture).entries


def test_a_missing_include_is_suggested():
    report = judge().check(task(), changed(after(START, "uint32_t word;")))
    assert "<cstdint>" in report.diagnostics[0].message


def test_a_missing_header_is_named():
    report = judge().check(task(), changed(after(INCLUDE, "#include <vector>")))
    assert "vector" in report.diagnostics[0].message


def test_a_source_must_compile_for_its_own_architecture():
    source = changed(after(START, 'asm volatile("fence.proxy.async;");'))
    assert judge().check(task(architecture="sm80"), source).verdict == "compile_error"


def test_line_ends_pasted_spaces_and_a_byte_order_mark_change_nothing():
    broken = HONEST.replace(START, "float sum = 0")
    pasted = "\ufeff" + broken.replace("\n", "\r\n").replace(" ", "\xa0")
    assert judge().check(task(), pasted) == judge().check(task(), broken)
