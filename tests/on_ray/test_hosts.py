"""Programs on a Ray cluster of three hosts. Only the environment tells them of it."""

import os
import re
import site
import venv

import pytest

from tests.manual import BLOCKS, ON_RAY
from tests.on_ray.hosts import HEAD, Network, finish
from tests.support import write_script
from tests.train.helpers import make_table, write_files

PRELUDE = f"""
        import os, sys, time
        sys.path.append({os.getcwd()!r})
        import tidegate as tg
        from tests.support import Flag, eventually
"""


@pytest.fixture(scope="module")
def network():
    made = Network()
    try:
        made.add().wait()
        for host in [made.add(), made.add()]:
            host.wait()
        yield made
    finally:
        made.close()


def test_demo_gives_the_serial_answer(network):
    demo = ["examples/demo.py", "src/tidegate/embedded"]
    assert "Equal to a serial run" in finish(network.start_driver(demo))


def test_manuals_blocks_run(network, tmp_path):
    unset = {"TIDEGATE_ENGINE": "", "TIDEGATE_ADDRESS": ""}
    (block,) = (BLOCKS[name] for name in ON_RAY)
    assert "3 nodes" in network.run(tmp_path, block, **unset)


def test_map_on_other_hosts_pins_deaths_and_keeps_results_on_the_drivers(network, tmp_path):
    program = f"""
        import itertools, socket
        ran = Flag({str(tmp_path / "ran")!r})
        here = tg.get_runtime_context().get_node_id()
        far = dict(label_selector={{"ray.io/node-id": f"!{{here}}"}})
        far["cache"] = {str(tmp_path / "cache")!r}

        def work(number):
            ran.set(number)
            if number == -1:
                os._exit(1)
            while number == -2:
                time.sleep(0.01)
            return tg.get_runtime_context().get_task_id(), socket.gethostname()

        tasks = []

        def inputs():
            # Calls are batched on a host once it has its journals.
            while len(tasks) - len(set(tasks)) < 300 or len(set(hosts[-300:])) < 2:
                yield next(numbers)
            for special in (-1, -2):
                yield from itertools.islice(numbers, 100)
                yield special

        numbers, hosts, errors = itertools.count(), [], []
        options = dict(ordered=False, return_exceptions=True, max_retries=0, timeout_s=3)
        for found in tg.imap(work, inputs(), **options, **far):
            if isinstance(found, Exception):
                errors.append(type(found).__name__)
            else:
                tasks.append(found[0]), hosts.append(found[1])
        print(sorted(errors), socket.gethostname() in hosts)
        task = tg.remote(**far)(work)
        assert tg.get(task.remote(-3)) == tg.get(task.remote(tg.put(-3))) == tg.get(task.remote(-3))
        tg.get(task.remote(0))
        assert sorted(map(int, ran.lines())) == list(range(-3, next(numbers)))
    """
    output = network.run(tmp_path, PRELUDE + program)
    assert "['TaskTimeoutError', 'WorkerCrashedError'] False" in output


def test_strict_spread_takes_every_host_and_each_enforces_limits(network, tmp_path):
    program = """
        import socket
        from tidegate.util import placement_group
        from tidegate.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        @tg.remote(max_memory="200MiB", num_cpus=1)
        class Hog:
            def host(self):
                return socket.gethostname()

            def eat(self):
                held = b"x" * (400 << 20)
                time.sleep(20)

        group = placement_group([{"CPU": 1}] * 3, "STRICT_SPREAD")
        assert tg.get(group.ready()) == group
        assert not placement_group([{"CPU": 0.1}] * 4, "STRICT_SPREAD").wait(0.2)
        bundles = [PlacementGroupSchedulingStrategy(group, index) for index in range(3)]
        hogs = [Hog.options(scheduling_strategy=bundle).remote() for bundle in bundles]
        hosts = tg.get([hog.host.remote() for hog in hogs])
        assert sorted(hosts) == sorted(node["NodeManagerAddress"] for node in tg.nodes())
        for hog in hogs:
            try:
                tg.get(hog.eat.remote())
            except tg.exceptions.OutOfMemoryError as error:
                print("raised:", error)
        assert len(tg.memory_summary().stores) == 3
    """
    output = network.run(tmp_path, PRELUDE + program)
    assert len(re.findall(r"raised: .*over its max_memory of 200 MiB, in eat\(\)", output)) == 3


@pytest.mark.parametrize(
    ("env", "before", "advice"),
    [
        ({"RAY_AUTH_TOKEN": "wrong"}, "", "token"),
        ({"RAY_AUTH_MODE": "disabled"}, "", "RAY_AUTH_MODE"),
        ({"TIDEGATE_ADDRESS": "10.77.0.99:6379"}, "", "No Ray cluster answers at 10.77.0.99:6379"),
        ({"TIDEGATE_ADDRESS": f"ray://{HEAD}"}, "", "ray job submit"),
        ({}, "import ray; ray.__version__ = '2.53.0'", "Install the cluster's versions"),
        ({}, "import ray; sys.version_info = 3, 99, 0", "Install the cluster's versions"),
    ],
)
def test_driver_that_cannot_join_is_told_what_to_do(network, tmp_path, env, before, advice):
    program = f"import sys, tidegate\n{before}\ntidegate.init()"
    assert advice in network.run(tmp_path, program, status=1, **env).split("Traceback")[-1]


def test_node_without_tidegate_is_named(network, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (packages,) = (tmp_path / "bare").glob("lib/*/site-packages")
    for entry in os.scandir(site.getsitepackages()[0]):
        if "tidegate" not in entry.name:
            os.symlink(entry.path, packages / entry.name)
    python = str(tmp_path / "bare/bin/python")
    bare = network.add("--num-cpus=0", '--resources={"bare": 2}', python=python).wait()
    program = """
        there = {"num_cpus": 0, "resources": {"bare": 1}}
        actor = tg.remote(**there)(type("Far", (), {"ping": lambda self: 1})).remote()
        for ref in (tg.remote(**there)(lambda: 1).remote(), actor.ping.remote()):
            try:
                tg.get(ref)
            except tg.exceptions.RuntimeEnvSetupError as error:
                print("told:", str(error).splitlines()[0])
    """
    try:
        output = network.run(tmp_path, PRELUDE + program)
    finally:
        bare.kill()
    assert output.count(f"told: The Ray node at {bare.address} lacks tidegate") == 2


def test_an_actor_whose_host_does_not_share_its_checkpoint_dir_says_so(network, tmp_path):
    program = """
        here = tg.get_runtime_context().get_node_id()
        far = dict(label_selector={"ray.io/node-id": f"!{here}"})
        far["checkpoint_dir"] = os.environ["TMPDIR"]
        tg.get(tg.remote(**far)(type("Far", (), {"ping": lambda self: 1})).remote().ping.remote())
    """
    assert "that all hosts share" in network.run(tmp_path, PRELUDE + program, status=1)


def test_xparl_and_xgboost_ray_programs_reach_the_other_hosts(network, tmp_path):
    (tmp_path / "beside.py").write_text("import parl\nNAME = 'beside'")
    (tmp_path / "settings.txt").write_text("sent")
    program = f"""
        import os, socket, numpy as np, parl, xgboost, xgboost_ray

        @parl.remote_class
        class Env:
            def look(self):
                import beside
                return socket.gethostname(), beside.NAME, open("settings.txt").read()

        class Tells(xgboost.callback.TrainingCallback):
            def after_iteration(self, *_):
                xgboost_ray.session.put_queue(socket.gethostname())

        os.chdir({str(tmp_path)!r})
        parl.connect({HEAD!r}, distributed_files=["*.txt"])
        envs = [Env() for _ in range(3)]
        print(sorted(env.look() for env in envs)[-1])
        del envs
        x, extra = np.arange(600.0).reshape(300, 2), {{}}
        how = {{"ray_params": {{"num_actors": 3}}, "additional_results": extra}}
        xgboost_ray.train({{}}, xgboost_ray.RayDMatrix(x, x[:, 0]), 1, callbacks=[Tells()], **how)
        print("hosts:", len({{hosts[0] for hosts in extra["callback_returns"]}}))
    """
    output = finish(
        network.start_driver(["-m", "tidegate", "run", write_script(tmp_path, program)])
    )
    assert "('10.77.0.3', 'beside', 'sent')" in output
    assert "hosts: 3" in output


def training(folder, program):
    files = write_files(folder / "data", make_table(8000), 20)
    return f"""{PRELUDE}
        import itertools, numpy as np
        from tests.train.faults import Faults
        from tests.train.helpers import BINARY, kinds, make_table
        from tidegate import train

        tg.init(runtime_env={{"py_modules": ["tests"]}})
        data, folder = train.Dataset({files!r}, "y"), {str(folder)!r}
        {program}
        assert [r.rows for r in result.history] == [8000] * len(result.history)
        shown = tg.state.snapshot("training").training[0]
        assert (shown.state, shown.rounds_done) == ("FINISHED", len(result.history))
        tg.shutdown()
        tg.init("local", engine="embedded")
        calm = train.fit(BINARY, data, len(result.history))
        predictions = [train.predict(r.model, make_table(500, 1)) for r in (result, calm)]
        assert np.array_equal(*predictions)
        print([size for size, _ in itertools.groupby(r.workers for r in result.history)])
    """


def test_two_deaths_change_nothing_in_the_model(network, tmp_path):
    program = """
        faults = Faults(folder, {4: 2, 29: 0}, 4)
        options = {"workers": 4, "min_workers": 3, "cpus_per_worker": 0.5, "callbacks": [faults]}
        result = train.fit(BINARY, data, 55, **options)
        assert kinds(result).count("death") == 2, result.events
    """
    assert "4, 3, 4, 3, 4]" in network.run(tmp_path, training(tmp_path, program))


@pytest.mark.parametrize("fault", ["kill", "cut_link"])
@pytest.mark.timeout(300)  # Ray may send the replacement to the cut host, until it gives that up.
def test_training_outlives_a_host_and_asks_for_another(network, tmp_path, flag, fault):
    reached, struck, wanted = flag(), flag(), flag()
    program = f"""
        import ray.autoscaler.v2.sdk, threading

        class Pauses(Faults):
            def before_iteration(self, model, epoch, evals_log):
                if epoch < 10 and train.world_size() < 3:
                    time.sleep(3)  # Rounds are when the last worker can join.
                if epoch == 10:
                    Flag({reached.path!r}).set(train.world_size())
                    Flag({struck.path!r}).wait()
                if epoch == 15:
                    Flag({wanted.path!r}).wait(1, 130)

        def demand():
            status = ray.autoscaler.v2.sdk.get_cluster_status({HEAD!r})
            return status.resource_demands.ray_task_actor_demand

        def watch(news):
            if isinstance(news, train.Round) and news.round == 12:
                report = lambda: Flag({wanted.path!r}).set(eventually(demand, 120))
                threading.Thread(target=report, daemon=True).start()

        options = {{"workers": 3, "min_workers": 2, "cpus_per_worker": 1, "freeze_timeout_s": 5}}
        slow = Pauses(folder, {{}}, 0)
        result = train.fit(BINARY, data, 20, callbacks=[slow], on_progress=watch, **options)
    """
    victim = network.hosts[2] if fault == "kill" else network.hosts[1]
    if fault == "cut_link" and not network.hosts[2].init.is_running():
        network.add().wait()
    driver = network.start_driver([write_script(tmp_path, training(tmp_path, program))])
    try:
        assert reached.wait(3, 120) == ["3"] * 3
        getattr(victim, fault)()
    finally:
        struck.set()
        output = finish(driver)
    assert "3, 2]" in output
    assert "'CPU': 1" in wanted.lines()[0]
