"""Names of Ray's for what tidegate lacks: calls that say so, and errors that are never raised."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from tidegate.exceptions import ObjectLostError, RayError, RaySystemError


def _refusal(what: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(
            f"tidegate has no {what}. For the real Ray, use `tidegate run --engine ray ...`."
        )

    return refuse


ClientBuilder = client = connect = disconnect = _refusal("Ray Client")
cpp_function = java_actor_class = java_function = _refusal("calls into Java or C++")

_ERRORS: dict[str, tuple[type[Exception], ...]] = {
    "ActorHandleNotFoundError": (ValueError, RayError),
    "AuthenticationError": (RayError, ConnectionError),
    "CrossLanguageError": (RayError,),
    "GcsPassiveError": (RayError,),
    "OufOfBandObjectRefSerializationException": (RayError,),
    "PlasmaObjectNotAvailable": (RayError,),
    "RayCgraphCapacityExceeded": (RaySystemError,),
    "RayChannelError": (RaySystemError,),
    "RayChannelTimeoutError": (RaySystemError, TimeoutError),
    "RayDirectTransportError": (RaySystemError,),
    "ReferenceCountingAssertionError": (ObjectLostError, AssertionError),
    "RpcError": (RayError,),
    "StreamingGeneratorReplayInconsistentError": (RaySystemError,),
    "UserCodeException": (RayError,),
}
globals().update(
    {name: type(name, bases, {"__module__": __name__}) for name, bases in _ERRORS.items()}
)
