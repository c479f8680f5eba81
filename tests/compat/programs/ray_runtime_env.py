"""What a `runtime_env` does to a worker. Lines that start with => are compared."""

import locale
import os
import tempfile
import time

import ray
from ray.runtime_env import RuntimeEnv


def set_up():
    os.environ["SET_UP"] = os.environ.get("SET_UP", "") + "once"


@ray.remote
def look():
    names = ("BARE", "BRACED", "UNSET", "SET_UP")
    seen = [os.environ.get(name) for name in names]
    return seen, time.localtime(0).tm_hour, tempfile.gettempdir(), locale.getlocale()[0]


@ray.remote
class Reader:
    def __init__(self):
        self.seen = os.environ["SET_UP"]

    def read(self):
        return self.seen


os.environ["OUTER"] = "outer"
ray.init(num_cpus=1, runtime_env={"worker_process_setup_hook": set_up})
variables = {"BARE": "a:$OUTER", "BRACED": "${OUTER}b", "UNSET": "$NO_SUCH|${NO_SUCH}|$"}
variables |= {"TZ": "JST-9", "TMPDIR": "/var/tmp"}
for more in ({}, {}, {"LC_ALL": "C"}):
    print("=>", ray.get(look.options(runtime_env={"env_vars": variables | more}).remote()))
print("=>", ray.get(Reader.remote().read.remote()))

env = RuntimeEnv(pip=["six"], env_vars={"A": "b"})
print("=>", env.has_pip(), env.has_uv(), env.has_conda(), env.has_working_dir())
print("=>", sorted(env.pip_config().items()), env.uv_config(), env.get("uv", 1), env.image_uri())
