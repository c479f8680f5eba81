"""An actor's instance and its replies, to bytes and back."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from tidegate.checkpointing.plan import Plan
from tidegate.engine import current
from tidegate.engine.refs import ActorReference, ObjectRef
from tidegate.exceptions import ObjectLostError, RayError
from tidegate.serialization import attachments, errors, pickler
from tidegate.serialization.unsendable import value_error


def _gpu_states(cuda: Any) -> list[Any]:
    return cuda.get_rng_state_all() if cuda.is_initialized() else []


def _set_gpu_states(cuda: Any, states: list[Any]) -> None:
    if states and cuda.is_available():
        cuda.init()
        cuda.set_rng_state_all(states[: cuda.device_count()])
    else:  # `torch.manual_seed` also holds for a GPU that is first used later.
        cuda.manual_seed_all(sys.modules["torch"].initial_seed())


_GENERATORS: dict[str, tuple[set[str], Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    "random": ({"random"}, lambda m: m.getstate(), lambda m, to: m.setstate(to)),
    "numpy.random": ({"numpy", "random"}, lambda m: m.get_state(), lambda m, to: m.set_state(to)),
    "torch": ({"torch"}, lambda m: m.get_rng_state(), lambda m, to: m.set_rng_state(to)),
    "torch.cuda": ({"torch"}, _gpu_states, _set_gpu_states),
}
"""Libraries' own random generators are part of the state of a class that has these names."""
_VALUE, _ERROR = b"v", b"e"
_GIVEN, _HANDLE = "given ", "handle "


class _Gone:
    """In place of a handle that a method was given in an earlier run."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise RayError(
            "This handle was saved in an earlier run, and its actor has ended. Set it again, or "
            "give it to the constructor: those are renewed."
        )


class _UnpinningPickler(pickler.Pickler):
    """Or an actor would live on for good, if its handle had once been in a state."""

    def reducer_override(self, obj: Any) -> Any:
        reduce = getattr(type(obj), "reduce_unpinned", super().reducer_override)
        return reduce(obj)


class Values(attachments.NamingPacker):
    def __init__(self, plan: Plan, name: str, args: Any, kwargs: Any) -> None:
        super().__init__(pickler.Pickler, {cls: name for name, cls in plan.classes.items()})
        self._plan, self._name = plan, name
        self._generators = [m for m, (names, *_) in _GENERATORS.items() if names <= plan.packages]
        self._for_replies = attachments.NamingPacker(pickler.Pickler, self.names)
        attached = getattr(self._for_replies.pack((args, sorted(kwargs.items()))), "attached", ())
        self._given = [each for each in attached if isinstance(each, ObjectRef | ActorReference)]
        """Each run gives the constructor its references anew, so their places stand for them."""
        self._given_texts = {
            each: f"{_GIVEN}{at}" for at, each in reversed(list(enumerate(self._given)))
        }
        self._texts: dict[Any, str] = {}
        """Of the other handles in the state that was packed last."""
        self._saved_texts: dict[Any, str] = {}
        """Those of the last save keep their actors alive, since a call may be undone."""

    def attachment_for(self, obj: Any) -> Any:
        found = super().attachment_for(obj)
        if found is not obj:
            return found
        if obj in self._given_texts:
            return self._given_texts[obj]
        if isinstance(obj, ObjectRef):
            raise TypeError("a reference does not outlive its program: keep its value")
        if obj not in self._texts:
            self._texts[obj] = self._saved_texts.get(obj) or self._text_of(obj)
        return self._texts[obj]

    def _text_of(self, handle: ActorReference) -> str:
        _UnpinningPickler(file := io.BytesIO()).dump(handle)
        return f"{_HANDLE}{file.getvalue().hex()} {self._plan.run}"

    def _resolve(self, text: str) -> Any:
        if text.startswith(_GIVEN):
            return self._given[int(text.removeprefix(_GIVEN))]
        if text.startswith(_HANDLE):
            _, pickled, run = text.split(" ", 2)
            return pickle.loads(bytes.fromhex(pickled)) if run == self._plan.run else _Gone()
        if text not in self._plan.classes:
            raise ValueError(f"The saved state has a {text}, which {self._name} no longer uses.")
        return self._plan.classes[text]

    def pack_state(self, instance: Any) -> Sequence[Any]:
        states = {
            name: _GENERATORS[name][1](sys.modules[name])
            for name in self._generators
            if name in sys.modules
        }
        self._texts = {}
        try:
            return attachments.flatten(self.pack((instance, states)))
        except MemoryError:
            raise
        except Exception as error:
            what = f"the state of {self._name}"
            raise value_error(what, "self", instance, error, self.pack) from None

    def note_saved(self) -> None:
        self._saved_texts = self._texts

    def load_state(self, flat: bytes) -> Any:
        instance, states = attachments.unpack(attachments.unflatten(flat), self._resolve)
        are_the_drivers = current.is_inline()
        for name, state in () if are_the_drivers else states.items():
            __import__(name)
            _GENERATORS[name][2](sys.modules[name], state)
        return instance

    def copy(self, value: Any) -> Any:
        """For what is sent later, since it may be a part of the state, which goes on changing."""
        if type(value) in attachments.ATOMS:
            return value
        try:
            return attachments.unpack(
                self._for_replies.pack(value),
                lambda each: self._resolve(each) if isinstance(each, str) else each,
            )
        except Exception:  # The engine or the caller will say why.
            return value

    def pack_reply(self, result: Any) -> bytes:
        """One with references is not kept, since they could then never be freed."""
        try:
            packed = self._for_replies.pack(result)
        except Exception:  # The engine is about to say why.
            return b""
        if isinstance(packed, bytes):
            return _VALUE + packed
        return b"" if packed.has_references else b"".join([_VALUE, *attachments.flatten(packed)])

    def pack_error(self, error: BaseException, method: str) -> bytes:
        return _ERROR + errors.pack_error(error, f"{self._name}.{method}", pickler.dumps)[1]

    def replay(self, reply: bytes | None, method: str) -> Any:
        if not reply:
            raise ObjectLostError(
                f"{self._name}.{method}() has run, and counts in the actor's state, but its reply "
                "was lost with the actor's process. It is not run again."
            )
        if reply.startswith(_ERROR):
            raise errors.unpack_error(reply[1:])
        return attachments.unpack(attachments.unflatten(reply[1:]), self._resolve)
