"""Starting a task or an actor's call through Ray, and the client behind an actor's handle."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

import ray
import ray.cloudpickle

from tidegate.engine.protocol import Submit
from tidegate.engine.specs import STREAMING, MethodSpec, RetryOn, TaskSpec
from tidegate.on_ray.driver import options
from tidegate.on_ray.errors import translated
from tidegate.on_ray.payloads import PLAIN, as_argument, dumps
from tidegate.on_ray.refs import RayRef, load_by_hand
from tidegate.on_ray.session import Session
from tidegate.on_ray.streams import RayStream
from tidegate.on_ray.worker import actors
from tidegate.serialization.unsendable import UnsendableArguments
from tidegate.usercode.functions import Loads


def call(session: Session, remote: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Call one of Ray's `.remote`s, with Ray's own references in place of ours."""
    if session.ended:
        session.check()
    if not vars(session.thread):
        session.note_thread()
    for arg in (*args, *kwargs.values()) if kwargs else args:
        if type(arg) not in PLAIN:
            args = [_for_ray(each) for each in args]
            kwargs = {name: _for_ray(each) for name, each in kwargs.items()} if kwargs else kwargs
            break
    try:
        return remote(*args, **kwargs)
    except ray.exceptions.RayError as error:
        raise translated(error) from None
    except (TypeError, pickle.PicklingError) as error:  # The API has checked the signature.
        raise UnsendableArguments(error, dumps) from error


def _for_ray(arg: Any) -> Any:
    if type(arg) is not RayRef:
        return as_argument(arg)
    arg.ray_session.check()
    return arg.inner


def submitter(session: Session, remote: Callable[..., Any], spec: TaskSpec | MethodSpec) -> Submit:
    count, has_backpressure = spec.num_returns, spec.run_ahead > 0
    if count == 1:
        return lambda args, kwargs: RayRef(session, call(session, remote, args, kwargs))
    if count == STREAMING:
        return lambda args, kwargs: RayStream(
            session, call(session, remote, args, kwargs), has_backpressure
        )

    def submit(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[RayRef] | None:
        return [RayRef(session, ref) for ref in call(session, remote, args, kwargs) or ()] or None

    return submit


def cancel_all(session: Session, force: bool) -> None:
    """Ray cancels only by a reference whose owner it knows, so dropped ones are made again."""
    core, own = ray._private.worker.global_worker.core_worker, ray.put(None)
    address, parents = core.get_owner_address(own), list(session.parents)

    def cancel(task: Any) -> None:
        ref = ray.ObjectRef(task.binary() + (1).to_bytes(4, "little"))
        core.deserialize_and_register_object_ref(ref.binary(), None, address, b"")
        try:
            ray.cancel(ref, force=force)
        except ValueError:  # It is an actor's call, which cannot be forced.
            ray.cancel(ref)

    pending = (task for parent in parents for task in core.get_pending_children_task_ids(parent))
    session.on_rays_thread(lambda: list(map(cancel, pending)))


class RayActorClient:
    def __init__(self, session: Session, inner: Any) -> None:
        self.session, self.inner = session, inner

    @property
    def actor_id(self) -> str:
        return self.inner._actor_id.hex()  # type: ignore[no-any-return]

    def bind(self, spec: MethodSpec, retry_on: RetryOn) -> Submit:
        method = getattr(self.inner, actors.method_name(spec.method))
        chosen = options.for_method(spec, retry_on)
        first: tuple[object, ...] = ()
        if spec.is_dynamic or (method._is_generator and spec.num_returns != STREAMING):
            method, first = getattr(self.inner, actors.UNROLL), (spec.method, spec.is_dynamic)

        def remote(*args: Any, **kwargs: Any) -> Any:
            # In older Rays, `.options()` makes a cycle, which would keep the actor past its handle.
            return method._remote(first + args, kwargs, **chosen)

        submit = submitter(self.session, remote, spec)
        if not retry_on:
            return submit
        retries = {actors.RETRY_KEYWORD: (retry_on, spec.max_retries)}
        return lambda args, kwargs: submit(args, kwargs | retries)

    def kill(self, no_restart: bool) -> None:
        self.session.check()
        ray.kill(self.inner, no_restart=no_restart)

    def __reduce__(self) -> tuple[Any, ...]:
        return load_by_hand, (ray.cloudpickle.dumps(self),)  # As for a reference.

    def reduce_unpinned(self) -> tuple[Any, ...]:
        inner = Loads(pickle.loads, pickle.dumps(self.inner))  # Only Ray's own pickler pins.
        return RayActorClient(self.session, inner).__reduce__()
