"""`parl.remote.exceptions`."""

from __future__ import annotations


class _Described(Exception):
    error_info: str

    def __str__(self) -> str:
        return self.error_info


class ResourceError(_Described):
    """xparl raises this when it tires of waiting for a CPU. We wait on."""

    def __init__(self, error_info: str) -> None:
        self.error_info = error_info


class RemoteError(_Described):
    """A call raised, or its instance died."""

    def __init__(self, func_name: str, error_info: str) -> None:
        self.error_info = f"The remote call `{func_name}` failed:\n{error_info}"


class RemoteSerializeError(RemoteError):
    """An argument or the result could not be pickled."""


class RemoteDeserializeError(RemoteError):
    """An argument could not be unpickled."""


class RemoteAttributeError(RemoteError):
    """The call raised AttributeError, or the instance has no such method."""


class FutureFunctionError(_Described):
    def __init__(self, func_name: str, error_info: str = "") -> None:
        self.error_info = f"The future of `{func_name}` holds an error.\n{error_info}"


class FutureGetRepeatedlyError(_Described):
    error_info = "This future's result has been taken already. Keep what the first get() returned."


class FutureObjectEmpty(_Described):
    error_info = "This future has no result yet."
