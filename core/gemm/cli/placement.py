"""Choosing where a command runs, from its `--backend` and `--device`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gemm.contract import Backend, Device
from gemm.errors import Unsupported
from gemm.runtime.config import fixed_fields
from gemm.runtime.dispatch import automatic_backends, where_backends_run
from gemm.runtime.registry import backends, device_name, find_backend, open_device, registry
from gemm.spec import Spec


@dataclass(frozen=True)
class Placement:
    """A backend, and an open device that it runs on."""

    backend: Backend
    device: Device
    #: Why the backend's hardware is not used, when the emulator stands in for it unasked.
    absence: str | None = None

    @property
    def notice(self) -> str | None:
        """What to tell the user when the emulator stands in."""
        return self.absence and f"{self.backend.name} is emulated on the CPU: {self.absence}"

    def gives_way(self, spec: Spec) -> str | None:
        return None if self.backend.capabilities.lack(spec) else self.backend.gives_way(spec, self.device)


def place(backend: str, device: str | None = None) -> Placement:
    """The named backend, on the named device, or else on its hardware, or else on the emulator."""
    found = find_backend(backend)
    try:
        return Placement(found, open_device(found, device))
    except Unsupported as refusal:
        if "emulator" not in found.device_kinds or (device and device_name(device) == "emulator"):
            raise Unsupported(f"cannot run {found.name}: {refusal}") from None
        if device:
            raise Unsupported(f"{refusal}; --device emulator runs it on the CPU") from None
        return Placement(found, open_device(found, "emulator"), str(refusal))


def placements(device: str | None = None, config: str | None = None) -> list[Placement]:
    """Where a job with no named backend may run, best first. Only a named device can be the emulator."""
    if device:
        devices = [device_name(device)]
    else:
        present = (info.device for info in backends() if info.device and info.device != "emulator")
        devices = sorted(dict.fromkeys(present), key=lambda name: name == "cpu")
    found, reasons = [], []
    for name in devices:
        for backend in automatic_backends(name, fixed_fields(config or "")):
            try:
                found.append(Placement(backend, open_device(backend, name)))
            except Unsupported as refusal:
                reasons.append(f"{backend.name}: {refusal}")
    if not found:
        why = "; ".join(reasons + registry().failures) or where_backends_run()
        raise Unsupported(f"no backend runs on {devices[0] if device else 'this machine'}: {why}")
    return found


def in_turn(found: Sequence[Placement], spec: Spec) -> list[Placement]:
    """As `matmul` would ask them: on each device, a backend that gives way comes after the others."""
    devices = [one.device.name for one in found]
    return sorted(found, key=lambda one: (devices.index(one.device.name), bool(one.gives_way(spec))))
