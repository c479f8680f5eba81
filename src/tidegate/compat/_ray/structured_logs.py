"""What `ray.init(logging_config=)` does. Workers take it over as they do any logging."""

from __future__ import annotations

import json
import logging
from typing import Any

from tidegate.embedded.client.engine import EmbeddedEngine
from tidegate.engine import current

_TEXT = "%(asctime)s\t%(levelname)s %(filename)s:%(lineno)s -- %(message)s"
_IN_JSON = "asctime", "levelname", "message", "filename", "lineno", "process"
STANDARD_ATTRIBUTES = frozenset({*vars(logging.makeLogRecord({})), *_IN_JSON, "taskName"})


class _Formatter(logging.Formatter):
    is_for_job = True

    def __init__(self, is_json: bool, attributes: list[str]) -> None:
        super().__init__(_TEXT)
        self._is_json, self._attributes = is_json, attributes

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        fields = {name: getattr(record, name, None) for name in self._attributes}
        fields |= {
            key: value for key, value in vars(record).items() if key not in STANDARD_ATTRIBUTES
        }
        fields |= _whereabouts() | {"timestamp_ns": int(record.created * 1e9)}
        if not self._is_json:
            return " ".join([text, *(f"{key}={value}" for key, value in fields.items())])
        names = [*_IN_JSON, *["exc_text"] * bool(record.exc_text)]
        return json.dumps({name: getattr(record, name) for name in names} | fields, default=str)


def _whereabouts() -> dict[str, Any]:
    if (engine := current.engine) is None:
        return {}
    context = engine.context()
    names = "job_id", "worker_id", "node_id", "actor_id", "task_id", "task_name", "actor_name"
    found = {name: getattr(context, name) for name in names}
    found["task_func_name"] = context.task_id and context.function_name
    return {name: value for name, value in found.items() if value}


def apply(config: Any) -> None:
    """`config` is our `LoggingConfig` or Ray's. Call this once the session has begun."""
    handler = logging.StreamHandler()
    handler.setLevel(config.log_level)
    attributes = list(config.additional_log_standard_attrs)
    handler.setFormatter(_Formatter(config.encoding == "JSON", attributes))
    root = logging.getLogger()
    # First, because workers take over a logger's first handler.
    others = [each for each in root.handlers if not isinstance(each.formatter, _Formatter)]
    root.handlers = [handler, *others]
    root.setLevel(config.log_level)
    if isinstance(engine := current.engine, EmbeddedEngine):
        engine.head.console.shows_sources = False  # A prefix would spoil the JSON.
