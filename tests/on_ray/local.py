"""A Ray on this machine. It takes seconds to start, so tests share one, and each joins it."""

import contextlib
import copy
import logging
import tempfile

from tests.support import needs_ray

_running = contextlib.ExitStack()
_options = {}


def use_ray(request, **options):
    """Start a Ray in place of the last, unless that has the same options. A process has but one."""
    needs_ray()
    import ray

    if options != _options or request.node.get_closest_marker("new_ray"):
        _running.close()
        request.config.add_cleanup(_running.close)
        scratch = _running.enter_context(tempfile.TemporaryDirectory(prefix="ray", dir="/tmp"))
        _running.callback(ray.shutdown)
        _running.callback(_options.clear)
        ray.init("local", include_dashboard=False, _temp_dir=scratch, **copy.deepcopy(options))
        _options.update(options)
        logging.getLogger("ray").handlers[:] = [logging.lastResort]  # It follows `sys.stderr`.
    return ray
