"""Imports point one way, and importing starts nothing."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import gemm

ROOT = Path(__file__).parents[2]
PACKAGES = {
    path.name: path
    for pattern in (
        "core/gemm",
        "kit/gemm_*",
        "plugins/*/gemm_*",
        "tools/gemm_*",
        "conformance/gemm_*",
        "emulator/gemm_*",
    )
    for path in ROOT.glob(pattern)
    if (path / "__init__.py").exists()
}
BACKENDS = [name for name, path in PACKAGES.items() if path.parents[1].name == "plugins"]
VENDOR_LIBRARIES = {"cuda", "nvidia", "cupy", "triton", "pynvml"}


def imports_in(file):
    """Each dotted name that a file imports, inside its functions too."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import, which these tests would not follow"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def imports(package):
    return [(name, file.name) for file in PACKAGES[package].rglob("*.py") for name in imports_in(file)]


def imports_of(package, forbidden):
    return [(name, file) for name, file in imports(package) if name.partition(".")[0] in forbidden]


def test_the_core_imports_no_plugin_and_no_vendor_library():
    assert imports_of("gemm", VENDOR_LIBRARIES | set(PACKAGES) - {"gemm"}) == [
        ("cupy", "cupy_arrays.py")  # which is imported only for a CuPy array
    ]


def test_the_kit_imports_only_the_core_and_no_vendor_library():
    assert imports_of("gemm_kit", VENDOR_LIBRARIES | set(PACKAGES) - {"gemm", "gemm_kit"}) == []


def test_pytest_loads_only_the_conformance_options():
    table = '[project.entry-points.pytest11]\ngemm_conformance = "gemm_conformance.pytest_options"\n\n['
    assert table in (ROOT / "pyproject.toml").read_text(encoding="utf-8")


def test_the_emulator_knows_nothing_of_gemm():
    assert imports_of("gemm_emulator", set(PACKAGES) - {"gemm_emulator"}) == []


def test_the_conformance_suite_imports_no_backend():
    assert imports_of("gemm_conformance", set(BACKENDS)) == []


#: The core's modules and packages, lowest first. Each imports only from its own layer and those before it.
LAYERS = [
    "errors dtypes layout formats packing operands epilogue spec routing device array_library contract host"
    " fingerprint diagnostics",
    "plumbing codec native",
    "runtime",
    "arrays",
    "verification",
    "torch torch_plugin packed checkpoints",
    "api quantization",
    "__init__",
    "cli __main__",
]


def core_imports():
    """The modules of the core that each one imports, anywhere in its file. A package is its `__init__`."""
    files = {
        ".".join(file.relative_to(PACKAGES["gemm"]).with_suffix("").parts): file
        for file in PACKAGES["gemm"].rglob("*.py")
    }

    def module_of(name):
        parts = name.split(".")[1:]
        paths = (
            ".".join([*parts[:length], *end])
            for length in range(len(parts), -1, -1)
            for end in ([], ["__init__"])
        )
        return next(path for path in paths if path in files)

    return {
        module: {module_of(name) for name in imports_in(file) if name.partition(".")[0] == "gemm"} - {module}
        for module, file in files.items()
    }


def test_the_core_has_no_circle_of_imports():
    graphlib.TopologicalSorter(core_imports()).prepare()


def test_the_cores_layers_point_one_way():
    heights = {name: height for height, names in enumerate(LAYERS) for name in names.split()}
    upward = [
        (module, other)
        for module, others in core_imports().items()
        for other in others
        if heights[other.partition(".")[0]] > heights[module.partition(".")[0]]
    ]
    assert upward == []


def test_only_the_torch_layer_imports_pytorch():
    importers = {
        file
        for file in PACKAGES["gemm"].rglob("*.py")
        if any(name.partition(".")[0] == "torch" for name in imports_in(file))
    }
    assert {file.parent.name for file in importers} == {"torch"}


def loaded_by(code):
    script = f"import sys; {code}; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    return set(modules), {name.partition(".")[0] for name in modules}


def test_importing_gemm_loads_no_plugin_driver_or_framework():
    modules, packages = loaded_by("import gemm")
    assert packages & {"torch", "typer", "rich", "cupy", "triton", *PACKAGES} == {"gemm"}
    # The namespace packages themselves may be loaded at start-up, by a .pth file.
    assert not {name for name in modules if name.startswith("cuda.bindings.")}


def test_multiplying_host_arrays_loads_no_driver():
    modules, packages = loaded_by("import gemm, numpy; gemm.matmul(numpy.ones(2), numpy.ones(2))")
    assert "gemm_reference" in packages
    assert "torch" not in packages
    assert "cuda.bindings.driver" not in modules


def test_multiplying_tensors_loads_no_compiler():
    pytest.importorskip("torch")
    modules, _ = loaded_by(
        "import gemm, torch; gemm.matmul(torch.ones(2), torch.ones(2, requires_grad=True))"
    )
    assert "torch._dynamo" not in modules


def test_every_public_name_is_there_and_no_other():
    assert [getattr(gemm, name).__name__ for name in dir(gemm)] == sorted(gemm.__all__)
    with pytest.raises(AttributeError, match="matmull"):
        _ = gemm.matmull


def test_a_public_module_needs_no_import_of_its_own():
    assert "gemm.native" in loaded_by("import gemm; gemm.native.load_library")[0]


def test_any_module_of_the_core_can_be_the_first_that_is_imported():
    script = """if True:
        import importlib, pkgutil, sys, gemm
        for name in [module.name for module in pkgutil.iter_modules(gemm.__path__, "gemm.")]:
            if name not in ("gemm.torch", "gemm.__main__"):
                for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == "gemm"]:
                    del sys.modules[loaded]
                importlib.import_module(name)
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
