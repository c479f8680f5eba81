"""The actors that run one batch at a time."""

from __future__ import annotations

import signal
from typing import Any

from tidegate.api.lifecycle import engine
from tidegate.engine import current
from tidegate.exceptions import TaskCancelledError
from tidegate.jobs.journal import INTERRUPT
from tidegate.jobs.messages import Order, Reply, Shipment
from tidegate.jobs.worker import Run, adopt, forget_runs, run_batch
from tidegate.usercode import applying


class PoolProcess:
    """A process of a pool, or of an executor that has an initializer."""

    def __init__(
        self,
        number: int,
        authkey: bytes | None,
        name: str,
        initializer: Shipment | None,
        ref_ids: list[str],
        *values: Any,
    ) -> None:
        import multiprocessing

        # Programs pick a device, or a line for a progress bar, by these.
        own: Any = multiprocessing.current_process()
        if not current.is_inline():
            own.name, own._identity = f"PoolWorker-{number}", (number,)
        adopt(authkey)
        engine().print_bare(True)
        self._error: bytes | None = None
        if initializer is not None:
            run = Run()
            run.arguments = dict(zip(ref_ids, values, strict=True))
            try:
                function = run.load(initializer.packed)
                with applying.keeping_changes(function):
                    function()
            except Exception as error:
                self._error = run.error_record(error, name)

    def ready(self) -> bytes | None:
        """Return the initializer's error, if it raised."""
        return self._error

    def run(self, order: Order | bytes, *arguments: Any) -> tuple[Any, ...]:
        if self._error is not None:
            return Reply([], False, 0.0, 1, setup_error=self._error)
        return run_batch(order, *arguments)


class InstanceProcess:
    """Has the instance of a map's class, which its first batch builds."""

    def __init__(self, name: str, timeout_s: float | None) -> None:
        self._name, self._timeout_s, self._is_running = name, timeout_s, False

    def __repr__(self) -> str:
        return self._name

    def ready(self) -> None:
        pass

    def run(self, *arguments: Any) -> tuple[Any, ...]:
        """No engine interrupts an actor's call, so the runner signals us."""
        signal.signal(INTERRUPT, self._interrupt)
        try:
            self._is_running = True
            if self._timeout_s is None:
                return run_batch(*arguments)
            return engine().run_timed(self._name, self._timeout_s, run_batch, arguments)
        except KeyboardInterrupt:
            raise TaskCancelledError(f"{self._name} was interrupted.") from None
        finally:
            self._is_running = False

    def _interrupt(self, *_: object) -> None:
        if self._is_running:
            self._is_running = False
            raise KeyboardInterrupt

    def __ray_shutdown__(self) -> None:
        forget_runs()
