"""Finding plugins, and their backends by name."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import pluggy

from gemm.contract import CONTRACT_VERSION, FEATURES, Backend, Capabilities, Device, Evidence, Hooks
from gemm.errors import GemmError, InvalidInput, Unsupported

_DEVICE = re.compile(r"([a-z][a-z0-9_]*)(?::([0-9]{1,4}))?")
_fingerprints: dict[Backend, str] = {}


@dataclass(frozen=True)
class BackendInfo:
    """One row of `gemm.backends()`."""

    name: str
    #: The entry point, and the distribution that it came from.
    plugin: str
    version: str
    description: str = ""
    evidence: Evidence | None = None
    #: The hardware that it would run on here, or None.
    device: str | None = None
    device_description: str | None = None
    emulates: bool = False
    #: Why it does not run on hardware here, or the error that its plugin failed with.
    reason: str | None = None
    backend: Backend | None = field(default=None, repr=False, compare=False)

    @property
    def available(self) -> bool:
        return self.device is not None


@dataclass
class Registry:
    #: Every backend, and every plugin that failed. No device has been opened to fill these in.
    entries: list[BackendInfo] = field(default_factory=list)
    manager: pluggy.PluginManager = field(default_factory=lambda: pluggy.PluginManager("gemm"))

    @property
    def backends(self) -> list[Backend]:
        return [entry.backend for entry in self.entries if entry.backend]

    @property
    def failures(self) -> list[str]:
        """Each plugin that did not load, with its error."""
        return [f"{entry.name}: {entry.reason}" for entry in self.entries if entry.reason]

    def add(self, name: str, version: str, load: Callable[[], object]) -> None:
        """Register one plugin. Whatever it does wrong is recorded, and touches no other."""
        earlier = self.manager.get_plugin(name)
        try:
            plugin = load()
            self.manager.register(plugin, name)
            implementations = self.manager.hook.gemm_backends.get_hookimpls()
            found = [b for hook in implementations if hook.plugin is plugin for b in hook.function()]  # type: ignore[attr-defined]
            for position, backend in enumerate(found):
                check_backend(backend)
                _check_names(backend, self.backends + found[:position])
            self.entries += [_entry(backend, name, version) for backend in found]
        except (Exception, SystemExit) as error:
            if earlier is None:
                self.manager.unregister(name=name)
            reason = f"the plugin failed to load: {type(error).__name__}: {error}"
            self.entries.append(BackendInfo(name, name, version, reason=reason))

    def find(self, name: str) -> Backend:
        wanted = _canonical(name)
        by_name = [entry for entry in self.entries if entry.backend and wanted in _spellings(entry.backend)]
        # A plugin that failed has only its entry point's name, such as nvidia_sm90 for sm90.
        by_plugin = [
            entry
            for entry in self.entries
            if wanted == _canonical(entry.plugin) or (not entry.backend and wanted in entry.plugin.split("_"))
        ]
        if not (matches := by_name + by_plugin):
            known = ", ".join(backend.name for backend in self.backends) or "none; install gemm with pip"
            raise InvalidInput(f"unknown backend {name!r}; installed: {known}")
        if matches[0].backend is None:
            raise Unsupported(f"backend {name} cannot run: {matches[0].reason}")
        return matches[0].backend


def _entry(backend: Backend, plugin: str, version: str) -> BackendInfo:
    emulates = "emulator" in backend.device_kinds
    return BackendInfo(
        backend.name,
        plugin,
        version,
        backend.description,
        backend.evidence,
        emulates=emulates,
        backend=backend,
    )


def _check_names(backend: Backend, others: list[Backend]) -> None:
    names = _spellings(backend)
    for other in others:
        if names & _spellings(other):
            raise Unsupported(f"backend {backend.name} takes a name that {other.name} already has")


def check_backend(backend: Backend) -> None:
    """Refuse a backend whose declarations this version cannot honour."""
    if Backend not in type(backend).__mro__:
        raise Unsupported(
            f"a backend subclasses gemm.contract.Backend, and {type(backend).__name__} does not"
        )
    if not 1 <= backend.contract <= CONTRACT_VERSION:
        raise Unsupported(
            f"backend {backend.name} is written for contract {backend.contract}, "
            f"and this gemm has contract {CONTRACT_VERSION}; upgrade gemm"
        )
    if not isinstance(backend.capabilities, Capabilities):
        raise Unsupported(f"backend {backend.name} declares no Capabilities")
    if not isinstance(backend, Hashable):
        raise Unsupported(f"backend {backend.name} must be hashable, since plans are cached by it")
    if unknown := sorted(set(backend.capabilities.features) - FEATURES):
        raise Unsupported(f"backend {backend.name} declares unknown features: {', '.join(unknown)}")


@functools.cache
def registry() -> Registry:
    """The installed plugins. Those of gemm itself come first, so that no other can take their names."""
    from importlib.metadata import entry_points

    found = Registry()
    found.manager.add_hookspecs(Hooks)
    points = entry_points(group="gemm")
    for point in sorted(points, key=lambda point: (not point.dist or point.dist.name != "gemm", point.name)):
        found.add(point.name, f"{point.dist.name} {point.dist.version}" if point.dist else "", point.load)
    return found


def backends() -> list[BackendInfo]:
    """Every backend: whether it runs here, on what, and why not. A broken plugin is listed with its error."""
    return [_probed(entry) for entry in registry().entries]


def _probed(entry: BackendInfo) -> BackendInfo:
    if entry.backend is None:
        return entry
    try:
        device = open_device(entry.backend)
    except GemmError as error:
        return replace(entry, reason=str(error))
    except Exception as error:
        return replace(entry, reason=f"the plugin failed: {type(error).__name__}: {error}")
    return replace(entry, device=device.name, device_description=device.description)


def find_backend(backend: str | Backend) -> Backend:
    """A backend by any spelling of its name. One that is passed as an object need not be installed."""
    if isinstance(backend, str):
        return registry().find(backend)
    if not hasattr(backend, "capabilities"):
        raise InvalidInput(f"backend must be a name such as 'sm90', not {type(backend).__name__}")
    check_backend(backend)
    return backend


def fingerprint_of(backend: Backend) -> str:
    """`Backend.fingerprint`, worked out once."""
    if backend not in _fingerprints:
        _fingerprints[backend] = backend.fingerprint()
    return _fingerprints[backend]


def device_name(device: object) -> str:
    """The canonical spelling: "cpu", "emulator", or a kind with its index, such as "cuda:0"."""
    match = _DEVICE.fullmatch(str(device).strip().lower())
    if not match:
        raise InvalidInput(
            f"unknown device {device!r}; a device is cpu, emulator, or a kind and index such as cuda:0"
        )
    kind, index = match.groups()
    return kind if kind in ("cpu", "emulator") else f"{kind}:{int(index or 0)}"


def open_device(backend: Backend, device: str | None = None) -> Device:
    """A device for `backend`: the one named, or else the first of its own hardware."""
    name = device_name(device or backend.device_kinds[0])
    if name.partition(":")[0] not in backend.device_kinds:
        raise Unsupported(f"{backend.name} runs on {' or '.join(backend.device_kinds)}, not on {name}")
    return backend.open(name)


def _canonical(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


def _spellings(backend: Backend) -> set[str]:
    return {_canonical(name) for name in (backend.name, *backend.aliases)}
