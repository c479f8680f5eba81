"""A client's connection ends: lets go of all that it held."""

from __future__ import annotations

from tidegate.debugging.wording import DID_NOT_SHUT_DOWN, describe_program_end
from tidegate.embedded.ledger.base.agenda import Agenda, PeerGone
from tidegate.embedded.ledger.base.history import History
from tidegate.embedded.ledger.members.clients import Clients
from tidegate.embedded.ledger.model import Client, JobClient, Worker
from tidegate.embedded.ledger.objects.copies import Copies
from tidegate.embedded.ledger.objects.references import Objects
from tidegate.embedded.ledger.recovery.jobs import JobEndings
from tidegate.embedded.ledger.work.callers import Callers
from tidegate.embedded.ledger.work.streams import Streams
from tidegate.embedded.ledger.workers.processes import Workers


class Departures:
    def __init__(
        self,
        agenda: Agenda,
        history: History,
        clients: Clients,
        copies: Copies,
        objects: Objects,
        workers: Workers,
        streams: Streams,
        callers: Callers,
        jobs: JobEndings,
    ) -> None:
        self._agenda, self._clients, self._copies, self._objects = agenda, clients, copies, objects
        self._workers, self._streams, self._callers, self._jobs = workers, streams, callers, jobs
        self._history = history

    def on_closed(self, client: Client, _: object = None) -> None:
        if not client.connected:
            return
        self._clients.disconnect(client)
        if isinstance(client, Worker):
            self._workers.cut_off(client)
        elif isinstance(client, JobClient):
            self._record_end(client)
            self._jobs.end(client.scope, "its driver left")
        self._callers.drop_client(client)
        self._objects.drop_client(client)
        self._streams.lose_reader(client)
        self._copies.free_unclaimed(client)
        self._agenda.news.append(PeerGone(client.number))

    def _record_end(self, driver: JobClient) -> None:
        error = DID_NOT_SHUT_DOWN if driver.farewell is None else driver.farewell.error
        text = describe_program_end(driver.scope.config.name, driver.pid, error)
        self._history.record("exit" if error is None else "failure", text, driver.number)
