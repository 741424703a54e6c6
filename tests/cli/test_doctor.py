"""`gemm doctor` names each fault and its cure. NVIDIA's driver is a stand-in here."""

from types import SimpleNamespace

import pytest

from gemm import Unsupported
from gemm.contract import Backend, Capabilities
from gemm.registry import registry
from gemm_nvidia_common import Card, doctor, driver, nvrtc


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """A sound machine, whose fields a test then spoils."""
    state = SimpleNamespace(driver=13000, bindings="13.0.1", nvrtc=(13, 0), capability=(9, 0))

    def given(value):
        if isinstance(value, str):
            raise Unsupported(value)
        return value

    def call(name):
        return {"cuDriverGetVersion": given(state.driver), "cuDeviceGetCount": 1}[name]

    stand_in = SimpleNamespace(call=call, NOT_INSTALLED=driver.NOT_INSTALLED, NO_GPU=driver.NO_GPU)
    monkeypatch.setattr(doctor, "driver", stand_in)
    monkeypatch.setattr(doctor, "version", lambda name: state.bindings)
    monkeypatch.setattr(nvrtc, "version", lambda: given(state.nvrtc))
    monkeypatch.setattr(
        doctor,
        "open_cuda",
        lambda name: SimpleNamespace(description="Card", card=Card(state.capability, 1, 0, 0)),
    )
    return state


def trouble(cli, state="fault"):
    outcome = cli("doctor --json")
    findings = outcome.json["findings"]
    assert outcome.status == any(one["state"] == "fault" for one in findings) == (not outcome.json["ok"])
    return {one["subject"]: f"{one['text']} -> {one['cure']}" for one in findings if one["state"] == state}


def test_a_sound_machine_has_no_fault_and_each_finding_comes_once(cli):
    outcome = cli("doctor")
    assert (outcome.status, outcome.out.splitlines()[-1]) == (0, "No faults.")
    assert outcome.out.count("Card, sm_90") == 1


@pytest.mark.parametrize(
    ("change", "subject", "cause", "cure"),
    [
        ({"driver": 12040}, "NVIDIA driver", "CUDA 12.4, which is too old", "cuda-bindings==12.9.*"),
        ({"driver": 11080, "bindings": "12.9.4", "nvrtc": (12, 9)}, "NVIDIA driver", "11.8", "driver 525"),
        ({"driver": "the NVIDIA driver does not start (MISMATCH)"}, "NVIDIA driver", "MISMATCH", "reboot"),
        ({"nvrtc": (12, 9)}, "NVRTC", "does not match the bindings", "nvidia-cuda-nvrtc==13.*"),
        (
            {"nvrtc": "NVRTC cannot be loaded", "bindings": "12.9.4"},
            "NVRTC",
            "cannot be loaded",
            "nvrtc-cu12",
        ),
        ({"bindings": "11.8.7"}, "CUDA bindings", "11.8.7", "cuda-bindings==13.*"),
        ({"capability": (7, 5)}, "cuda:0", "sm_75, is older than sm_80", "reference"),
        ({"capability": (19, 0)}, "cuda:0", "newer than this NVRTC", "--upgrade"),
    ],
)
def test_a_fault_of_the_cuda_stack_has_its_cause_and_cure(cli, machine, change, subject, cause, cure):
    vars(machine).update(change)
    ((found, text),) = trouble(cli).items()
    assert (found, cause in text.partition("->")[0], cure in text.partition("->")[2]) == (subject, True, True)


def test_absent_hardware_is_explained_and_is_no_fault(cli, machine, monkeypatch):
    machine.driver = driver.NOT_INSTALLED
    assert "install driver 580" in trouble(cli, "absent")["NVIDIA driver"]
    machine.driver = driver.NO_GPU
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES is ''" in trouble(cli, "absent")["NVIDIA driver"]
    assert trouble(cli) == {}


def test_an_unwritable_cache_and_a_corrupt_tuning_file(cli, tmp_path, monkeypatch):
    (tmp_path / "file").write_text("{")
    monkeypatch.setenv("GEMM_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setenv("GEMM_TUNING_FILE", str(tmp_path / "file"))
    faults = trouble(cli)
    assert "Not a directory" in faults["cache"]
    assert "set GEMM_CACHE_DIR" in faults["cache"]
    assert "not valid JSON" in faults["tuning"]


def test_each_way_in_which_a_plugin_can_break(cli, install):
    class Crashes(Backend):
        name, contract, capabilities = "crashes", 1, Capabilities({})

        def open(self, device):
            raise RuntimeError("no handle")

    registry().add("unloadable", "vendor-gemm 1.0", lambda: __import__("libvendor"))
    install("crashing", gemm_backends=lambda: [Crashes()])
    install("commanding", gemm_commands=lambda: 1 / 0)
    faults = trouble(cli)
    assert faults["plugin unloadable"].endswith("'libvendor' -> upgrade it, or pip uninstall vendor-gemm")
    assert "RuntimeError: no handle" in faults["plugin crashing"]
    assert "commanding's commands failed: ZeroDivisionError" in faults["commands"]
