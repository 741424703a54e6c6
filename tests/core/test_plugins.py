"""Finding plugins, and keeping a broken one from the rest."""

import json
import os
import subprocess
import sys

import pytest

import gemm
from gemm.contract import Backend, Capabilities, Hooks, hookimpl
from gemm.runtime.registry import Registry


def backend(**changes):
    fields = {"name": "good", "contract": 1, "capabilities": Capabilities({})} | changes
    return type("Made", (Backend,), {name: value for name, value in fields.items() if value is not None})()


def plugin(*backends):
    class Plugin:
        @hookimpl
        def gemm_backends(self):
            return backends

    return Plugin()


def empty_registry():
    registry = Registry()
    registry.manager.add_hookspecs(Hooks)
    return registry


def test_an_installed_plugin_that_fails_to_import_is_listed_and_the_rest_work(tmp_path, declare_plugin):
    declare_plugin(tmp_path, "broken", "broken_plugin")
    (tmp_path / "broken_plugin.py").write_text("raise OSError('libvendor.so is missing')")
    script = """if True:
        import gemm, json, numpy
        [broken] = [info for info in gemm.backends() if info.name == "broken"]
        print(json.dumps([broken.version, broken.reason, gemm.matmul(numpy.ones(3), numpy.ones(3)).item()]))
    """
    path = os.pathsep.join([str(tmp_path), *sys.path])
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path})
    reason = "the plugin failed to load: OSError: libvendor.so is missing"
    assert json.loads(output) == ["broken 1.0", reason, 3]


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (lambda: sys.exit("no driver"), "no driver"),
        (lambda: plugin(backend(name="new", contract=99)), "upgrade gemm"),
        (lambda: plugin(backend(name="new", capabilities=Capabilities({}, {"magic"}))), "features: magic"),
        (lambda: plugin(backend(name=None)), "name"),
        (lambda: plugin(object()), "subclasses gemm.contract.Backend"),
        (lambda: plugin(backend(name="new", __eq__=lambda self, other: True)), "hashable"),
        (lambda: plugin(backend(name="new"), backend(name="NEW")), "already has"),
        (lambda: plugin(backend(name="new", device_kinds=7)), "not iterable"),
    ],
)
def test_a_faulty_plugin_is_recorded_with_its_fault(load, reason):
    registry = empty_registry()
    registry.add("faulty", "", load)
    registry.add("fine", "", lambda: plugin(backend()))
    assert [found.name for found in registry.backends] == ["good"]
    with pytest.raises(gemm.Unsupported, match=reason):
        registry.find("faulty")


@pytest.mark.parametrize(("entry_point", "name"), [("second", "Good"), ("first", "other")])
def test_a_later_plugin_cannot_displace_an_earlier_one(entry_point, name):
    registry, original = empty_registry(), backend()
    first = plugin(original)
    registry.add("first", "", lambda: first)
    registry.add(entry_point, "", lambda: plugin(backend(name=name)))
    assert registry.backends == [original]
    assert registry.manager.get_plugins() == {first}


@pytest.mark.parametrize("spelling", ["sm90", "SM_90", "sm-90", "Hopper", "nvidia_sm90"])
def test_a_backend_is_found_by_any_spelling(spelling):
    registry, wanted = empty_registry(), backend(name="sm90", aliases=("hopper",))
    registry.add("nvidia_sm90", "", lambda: plugin(wanted))
    assert registry.find(spelling) is wanted


def test_the_reference_is_listed_as_available():
    [info] = [info for info in gemm.backends() if info.name == "reference"]
    assert (info.available, info.device, info.evidence, info.reason) == (True, "cpu", "hardware", None)
