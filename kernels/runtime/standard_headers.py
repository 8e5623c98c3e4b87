"""The standard headers that kernels written for nvcc include. NVRTC has none, so these stand in for them."""

PRELUDE = "nvcc_prelude.h"
"""What nvcc gives a source that includes nothing."""

_PRELUDE_TEXT = """
typedef unsigned short ushort;
typedef unsigned int uint;
#define INFINITY __builtin_bit_cast(float, 0x7F800000)
#define NAN __builtin_bit_cast(float, 0x7FC00000)
#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LN2 0.6931471805599453
#define M_PI 3.141592653589793
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476
"""
_FLOAT_LIMITS = """
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define DBL_MAX 0x1.fffffffffffffp1023
"""
_BUILT_IN = (
    "assert.h",
    "cassert",
    "math.h",
    "stdio.h",
    "cstdio",
    "stdlib.h",
    "cstdlib",
    "string.h",
    "cstring",
)
"""NVRTC itself declares what a device has of these."""
_MATH = "abs ceil cos erf exp exp2 fabs floor fma fmax fmin isinf isnan log log2 pow round sin sqrt tanh"


def _from_libcudacxx(*names: str) -> str:
    includes = "".join(f"#include <cuda/std/{name}>\n" for name in names)
    return includes + "namespace cuda::std {}\nnamespace std { using namespace ::cuda::std; }\n"


HEADERS: dict[str, str] = {
    PRELUDE: _PRELUDE_TEXT,
    **dict.fromkeys(_BUILT_IN, "\n"),
    **dict.fromkeys(("float.h", "cfloat"), _FLOAT_LIMITS),
    **{
        spelling: _from_libcudacxx(f"c{name}")
        for name in ("limits", "stddef", "stdint")
        for spelling in (f"c{name}", f"{name}.h")
    },
    **{name: _from_libcudacxx(name) for name in ("array", "limits", "tuple", "type_traits", "utility")},
    "algorithm": _from_libcudacxx("__algorithm/min.h", "__algorithm/max.h", "__algorithm/clamp.h"),
    "cmath": "".join(f"namespace std {{ using ::{name}; }}\n" for name in _MATH.split()),
}
