"""The host's description of an argument is read from the C++ that declares it."""

import re
import shutil
import subprocess
import textwrap
from pathlib import Path

import numpy as np
import pytest

import gemm_kit
from gemm import DType, Layout, Operand, Spec, Unsupported
from gemm_kit import HEADERS, Address, Scalar, Struct, StructType, divisor

SOURCE = """
#include "scheduler.cuh"
using Real = double;

// struct Sample { int hidden; };
struct Sample {
  u8 small;  // { and ; mean nothing here
  const Pair<int>* pairs;
  int first, strides[COUNT];
  static constexpr int limit = 3;

  struct Inner {
    int ignored;
  };
  template <int by> INLINE int scaled() const {
#pragma unroll
    for (int i = 0; i < limit; ++i) { if (strides[i]) return by; }
    return first;
  }

  /* Fields may follow functions. */
  Divisor by;
  Real alpha;
  u16 last;
};
"""
VALUES = {
    "last": 7,
    "small": 255,
    "pairs": Address("a"),
    "first": -1,
    "strides": (1, 2, 3),
    "by": divisor(5),
    "alpha": Scalar("alpha", np.float64),
}


@pytest.fixture
def declared(tmp_path):
    def declare(source=SOURCE, **meanings):
        (path := tmp_path / "sample.cuh").write_text(source)
        return StructType(path, "Sample", **{"Real": "double", "COUNT": 3, **meanings})

    return declare


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")
def test_fields_lie_where_a_compiler_puts_them_whatever_their_order_in_the_call(declared, tmp_path):
    sample = declared()(**VALUES)
    names = ("small", "pairs", "first", "strides", "by", "alpha", "last")
    claims = [f"sizeof(Sample) == {sample.size}"] + [
        f"__builtin_offsetof(Sample, {name}) == {span.start} && sizeof(Sample::{name}) == {len(span)}"
        for name, span in zip(names, sample.spans, strict=True)
    ]
    (tmp_path / "arithmetic.cuh").touch()
    flags = ["-std=c++17", "-D__device__=", "-D__forceinline__=inline", "-DCOUNT=3", f"-I{HEADERS}", "-I."]
    source = SOURCE + "".join(f"static_assert({claim});" for claim in claims)
    subprocess.run(
        ["c++", *flags, "-fsyntax-only", "-xc++", "-"], input=source, text=True, cwd=tmp_path, check=True
    )
    assert (sample.fields[0], sample.fields[2], sample.fields[-1]) == (255, -1, 7)


def test_a_misspelt_field_is_named_with_the_one_that_is_missing(declared):
    values = {name.replace("first", "frist"): value for name, value in VALUES.items()}
    with pytest.raises(TypeError, match=r"Sample of sample.cuh has no field frist, and needs first$"):
        declared()(**values)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("first", 1.0),
        ("first", Address("a")),
        ("pairs", 4096),
        ("strides", (1, 2)),
        ("strides", 1),
        ("by", 5),
        ("by", Struct.of(*divisor(5).fields)),
        ("alpha", Scalar("alpha", np.float32)),
        ("alpha", "1"),
    ],
)
def test_a_value_of_another_type_is_refused(declared, name, value):
    with pytest.raises(TypeError, match=f"^{name} in struct Sample"):
        declared()(**VALUES | {name: value})


@pytest.mark.parametrize(("name", "value"), [("small", 256), ("small", -1), ("first", np.int64(1 << 31))])
def test_a_number_that_would_wrap_is_refused(declared, name, value):
    with pytest.raises(Unsupported, match=f"{name} is {value}, which struct Sample"):
        declared()(**VALUES | {name: value})


@pytest.mark.parametrize(
    "member",
    [
        "alignas(16) int more;",
        "int more : 3;",
        "int more = 0;",
        "int more{0};",
        "int* more, again;",
        "unsigned long more;",
        "int more[2][2];",
        "int more[UNKNOWN];",
        "union { int more; };",
        "struct { int more; };",
        "struct More { int value; } more;",
        "struct Divisor more;",
        "virtual void more();",
        "\n#if MORE\nint more;\n#endif\n",
    ],
)
def test_a_declaration_that_cannot_be_read_is_never_passed_over(declared, member):
    with pytest.raises(TypeError, match=r"cannot read|preprocessor|needs a number"):
        declared(SOURCE.replace("u16 last;", f"u16 last; {member}"))(**VALUES)


@pytest.mark.parametrize("head", ["struct Other {", "struct alignas(32) Sample {", "struct Sample : Base {"])
def test_a_struct_must_be_declared_plainly(declared, head):
    with pytest.raises(TypeError, match="needs one line that starts"):
        declared(SOURCE.replace("\nstruct Sample {", f"\n{head}"))(**VALUES)


def test_the_docs_example_gives_the_tutorials_argument(tmp_path):
    docs = Path(__file__).parents[2] / "docs"
    page = "".join((docs / name).read_text("utf-8") for name in ("guides/ship-a-plugin.md", "plugins.md"))
    (tmp_path / "multiply.cu").write_text(re.search(r"```cpp\n(.*?)```", page, re.DOTALL)[1])
    x = Operand(DType.fp32, Layout.dense((5, 5), "c"))
    scope = {"__file__": tmp_path / "__init__.py", "gemm_kit": gemm_kit}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], scope)
    by_position = scope["matrix"](Spec(x, x, x), "b")
    exec(textwrap.dedent(re.search(r"^    MATRIX = .*?^(?=\|)", page, re.DOTALL | re.MULTILINE)[0]), scope)
    by_name = scope["matrix"](Spec(x, x, x), "b")
    assert (by_name.name, by_name.fields, by_name.spans) == ("Matrix", by_position.fields, by_position.spans)
