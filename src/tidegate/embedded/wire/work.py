"""Messages about objects, tasks, actors and placement groups."""

from msgspec import Struct, field

from tidegate.embedded.wire.base import Failure, Message, Request, Value
from tidegate.engine.specs import ActorSpec, GroupSpec, MethodSpec, TaskSpec

# Objects


class Share(Message):
    """A reference leaves its process. With no value, the sender will `Resolve` it."""

    id: int
    value: Value | None
    contained: list[int]
    is_code: bool = False
    site: int = 0
    actor: int = 0
    """The actor that owes the value, if any call of its default lane holds this one up."""


class Resolve(Message):
    id: int
    value: Value
    contained: list[int] = field(default_factory=list)


class Hold(Message):
    id: int


class Release(Message):
    ids: list[int]


class Fetch(Message):
    ids: list[int]


class Result(Message):
    id: int
    value: Value


class Localize(Request):
    """Bring an object to the sender's node, making it again if it was lost."""

    id: int


# Tasks


class Define(Message):
    """A function with its options. It is an object, so it goes when nothing refers to it."""

    id: int
    code: int
    spec: TaskSpec
    retry_on: bytes


class Submit(Message):
    """With no `args`, the last of `deps` holds them."""

    id: int
    template: int
    args: bytes | None
    deps: list[int]
    nested: list[int]
    parent: int
    site: int = 0


class Load(Message):
    """A template for a worker, with the code unless it was sent before."""

    id: int
    code: int
    code_value: bytes | None
    spec: TaskSpec
    retry_on: bytes


class Forget(Message):
    id: int


class Run(Message):
    """Run this task, if its ticket is still in your pipe when its turn comes."""

    ticket: int
    id: int
    template: int
    args: bytes | None
    deps: list[int]
    values: list[Value | None]
    follows: bool = False
    """The values that are None are results of the task sent before this one."""
    needs_clean_worker: bool = False
    """If earlier tasks have left memory behind in you, give it back."""


MAX_HANDED_ON = 8
"""A worker keeps no more results than this for a task that may follow."""


class GaveBack(Message):
    """The worker took this ticket, and then did not call the function."""

    ticket: int
    has_leftovers: bool = False
    """The task needs a clean worker, so this one should retire. Or else it lacks an argument."""


class Leftovers(Message):
    """Finished tasks have left this much memory in the sender that it cannot collect. 0: none."""

    size_bytes: int


class Done(Message):
    ticket: int
    values: list[Value]
    contained: list[list[int]] | None
    wants_retry: bool
    started_at: float
    duration_s: float
    peak_bytes: int = 0
    """The most that it added to its worker's memory. 0 if it was too short to add much."""
    retry_after_s: float = 0.0
    """What its error's `Retry-After` header asks for."""


class Blocked(Message):
    blocked: bool


class RunChild(Request):
    """The task with this ticket waits for these. Send one, to be run on top of it, if it may be.

    The answer is the child's ticket; or 0 for no; or -1 to ask again, as the line is taken back.
    """

    ticket: int
    ids: list[int]


class Cancel(Message):
    id: int
    force: bool
    recursive: bool


class CancelAll(Request):
    """All tasks of the sender's job."""

    force: bool


class CancelCall(Message):
    """To the maker of an actor call, from a process that it gave the reference to."""

    id: int
    recursive: bool


class Yielded(Message):
    """A generator's item: to the head, and from there to the consumer with a hold on it."""

    stream: int
    index: int
    id: int
    value: Value
    contained: list[int]


class Consumed(Message):
    stream: int
    count: int


class TakeBack(Message):
    """To the head loop: empty this worker's ticket pipe."""

    worker: int


class TookBack(Message):
    """From the head loop: these tickets came out of the sender's pipe, so it will not run them."""

    tickets: list[int]


# Actors


class CreateActor(Request):
    id: int
    code: int
    spec: ActorSpec
    interface: bytes
    args: bytes | None
    deps: list[int]
    nested: list[int]


class FoundActor(Struct, frozen=True):
    """The reply to a look-up by name. It comes with a hold."""

    id: int
    spec: ActorSpec
    interface: bytes


class FindActor(Request):
    name: str
    namespace: str | None


class StartActor(Message):
    id: int
    spec: ActorSpec
    interface: bytes
    code_value: bytes
    args: bytes | None
    deps: list[int]
    values: list[Value | None]
    restarted: bool


class ActorStarted(Message):
    failure: Failure | None


class ActorExiting(Message):
    pass


class Running(Message):
    """From an actor with a memory limit: the calls to blame if it is stopped."""

    calls: list[int]
    method: str


class WatchActor(Message):
    id: int


class ActorUp(Message):
    id: int
    worker: int
    node: int


class ActorDown(Message):
    id: int
    failure: Failure
    final: bool
    blamed: list[int] = field(default_factory=list)
    blame: Failure | None = None


class KillActor(Request):
    id: int
    no_restart: bool


class Method(Message):
    """Caller to actor, once a connection: what calls with this number mean."""

    number: int
    spec: MethodSpec
    retry_on: bytes


class Call(Message):
    id: int
    method: int
    args: bytes | None
    deps: list[int]
    values: list[Value | None]
    attempt: int = 1


class Window(Message):
    """Actor to caller: there are many of you, so hold calls back from this size on."""

    size_bytes: int


class Answer(Message):
    """Actor to caller, for results that are small and hold no references."""

    id: int
    values: list[Value]
    wants_retry: bool = False


class Publish(Message):
    """Any other result goes by way of the head, which then accounts for it."""

    id: int
    values: list[Value]
    contained: list[list[int]] | None
    wants_retry: bool


class Delivered(Message):
    """`granted` says, for each value, whether a hold comes with it.

    It is None for an error that may earn a retry, of which the head has kept nothing.
    """

    id: int
    values: list[Value]
    granted: list[bool] | None

    @property
    def wants_retry(self) -> bool:
        return self.granted is None


# Placement groups


class CreateGroup(Request):
    id: int
    spec: GroupSpec


class AwaitGroup(Message):
    """Make an object that takes `value` once the group is placed."""

    id: int
    group: int
    value: bytes


class RemoveGroup(Message):
    id: int


class FindGroup(Request):
    id: int
    name: str | None


FLUSH_TIMEOUT_S = 5.0


class StdoutClosed(Message):
    """From a driver, and on to its workers: nothing reads what they print, as after `| head`."""


class CountUnfinished(Request):
    """The sender's job is about to end, or with `of_all_jobs`, the cluster. The answer is how many
    actor calls and tasks that would drop. Calls count if they were made before `round` began."""

    of_all_jobs: bool
    round: int


class FlushWorkers(Request):
    """The sender's job is about to end, or with `of_all_jobs`, the cluster."""

    of_all_jobs: bool


class Flush(Message):
    """You are about to be killed. Run your exit handlers and flush your files, if you have any."""


class Flushed(Message):
    is_done: bool
    """If not, a second one follows."""
