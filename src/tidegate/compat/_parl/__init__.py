"""The modules of PARL's xparl, and where each of their names is in tidegate."""

from __future__ import annotations

from tidegate.compat._finder import names

_HERE = __name__
_CLIENT = names(f"{_HERE}.client", "connect disconnect get_global_client")
_DECORATOR = names(f"{_HERE}.proxies", "remote_class")
_MASTER, _WORKER = names(f"{_HERE}.cluster", "Master"), names(f"{_HERE}.cluster", "Worker")
_MACHINE = names(f"{_HERE}.utils", "get_free_tcp_port get_ip_address")
_EXCEPTIONS = names(
    f"{_HERE}.exceptions",
    "FutureFunctionError FutureGetRepeatedlyError FutureObjectEmpty RemoteAttributeError",
    "RemoteDeserializeError RemoteError RemoteSerializeError ResourceError",
)

MODULES: dict[str, dict[str, str]] = {
    "parl": _DECORATOR | names(f"{_HERE}.client", "connect __version__"),
    "parl.remote": _CLIENT | _DECORATOR | _MASTER | _WORKER | _EXCEPTIONS,
    "parl.remote.client": _CLIENT,
    "parl.remote.exceptions": _EXCEPTIONS,
    "parl.remote.future_mode": names(f"{_HERE}.proxies", "FutureObject"),
    "parl.remote.master": _MASTER,
    "parl.remote.monitor": names(f"{_HERE}.cluster", "ClusterMonitor"),
    "parl.remote.remote_decorator": _DECORATOR,
    "parl.remote.worker": _WORKER,
    "parl.utils": _MACHINE,
    "parl.utils.logger": names(
        f"{_HERE}.utils", "critical debug error exception get_dir info set_dir set_level warning"
    )
    | names("logging", "CRITICAL DEBUG ERROR INFO WARNING")
    | {"warn": f"{_HERE}.utils:warning"},
    "parl.utils.machine_info": _MACHINE,
}
NEVER_REAL = {f"parl.{name}" for name in ("algorithms", "core", "env")}


def missing(name: str) -> str:
    if name.startswith("parl.remote."):
        return f"{name} is one of xparl's inner modules, which tidegate replaces with its engine."
    return f"tidegate has only PARL's remote parts. For {name}, install PARL beside it."
