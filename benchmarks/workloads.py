"""The work of the suite `steady`, written twice: for Ray's API, and for a parallel `map`.

With only `map` there are no actors, stored objects or nested tasks. So the driver holds the state,
the shuffle goes through files, and the tree is worked off level by level.
"""

import os
import tempfile
import time

import numpy as np

from benchmarks.rows import check

WEIGHTS, UPDATES = 1_250_000, 30
ENVIRONMENTS, STEPS = 4, 300
PARTS, ROWS_A_PART = 8, 6_250_000
DEPTH, BRANCHES = 4, 4
STORE_BYTES = 200_000_000


def gradient(weights):
    return 1 - weights


def step(state, action):
    return (state * 31 + action) % 1009


def split(part):
    keys = np.arange(part * ROWS_A_PART, (part + 1) * ROWS_A_PART)
    return [np.ascontiguousarray(keys[target::PARTS]) for target in range(PARTS)]


def merge(*pieces):
    return int(np.concatenate(pieces).sum())


def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass
    return 1


def check_weights(weights):
    check(round(weights[-1], 9), round(1 - 0.8**UPDATES, 9))


def check_rollouts(states):
    expected = list(range(ENVIRONMENTS))
    for _ in range(STEPS):
        expected = [step(state, state % 3) for state in expected]
    check(list(states), expected)


def check_shuffle(sums):
    rows = PARTS * ROWS_A_PART
    check(sum(sums), rows * (rows - 1) // 2)


def on_api(api):
    """Yield each program's name, and a function that runs it. Actors are started beforehand."""

    @api.remote
    class Server:
        def reset(self):
            self.weights = np.zeros(WEIGHTS)
            return self.weights

        def apply(self, *gradients):
            for each in gradients:
                self.weights += 0.1 * each
            return self.weights

    @api.remote
    class Environment:
        def reset(self, state):
            self.state = state
            return state

        def step(self, action):
            self.state = step(self.state, action)
            return self.state

    @api.remote
    def tree(depth):
        return (
            sum(api.get([tree.remote(depth - 1) for _ in range(BRANCHES)]))
            if depth
            else burn(0.001)
        )

    server, environments = Server.remote(), [Environment.remote() for _ in range(ENVIRONMENTS)]
    compute, splitter, merger = (
        api.remote(gradient),
        api.remote(num_returns=PARTS)(split),
        api.remote(merge),
    )

    def parameter_server():
        weights = server.reset.remote()
        for _ in range(UPDATES):
            weights = server.apply.remote(compute.remote(weights), compute.remote(weights))
        check_weights(api.get(weights))

    def rollouts():
        states = api.get([each.reset.remote(n) for n, each in enumerate(environments)])
        for _ in range(STEPS):
            states = api.get(
                [e.step.remote(s % 3) for e, s in zip(environments, states, strict=True)]
            )
        check_rollouts(states)

    def shuffle():
        pieces = [splitter.remote(part) for part in range(PARTS)]
        check_shuffle(api.get([merger.remote(*column) for column in zip(*pieces, strict=True)]))

    yield from {"server": parameter_server, "rollouts": rollouts, "shuffle": shuffle}.items()
    yield "tree", lambda: check(api.get(tree.remote(DEPTH)), BRANCHES**DEPTH)


def _step(state):
    return step(state, state % 3)


def _split_to_files(job):
    folder, part = job
    for target, piece in enumerate(split(part)):
        np.save(os.path.join(folder, f"{part}-{target}"), piece)


def _merge_files(job):
    folder, target = job
    return merge(*(np.load(os.path.join(folder, f"{part}-{target}.npy")) for part in range(PARTS)))


def on_map(each):
    """The same, given `each(function, items)`, which returns a list."""

    def parameter_server():
        weights = np.zeros(WEIGHTS)
        for _ in range(UPDATES):
            weights = weights + 0.1 * sum(each(gradient, [weights] * 2))
        check_weights(weights)

    def rollouts():
        states = list(range(ENVIRONMENTS))
        for _ in range(STEPS):
            states = each(_step, states)
        check_rollouts(states)

    def shuffle():
        with tempfile.TemporaryDirectory() as folder:
            jobs = [(folder, part) for part in range(PARTS)]
            each(_split_to_files, jobs)
            check_shuffle(each(_merge_files, jobs))

    def tree():
        level = each(burn, [0.001] * BRANCHES**DEPTH)
        while len(level) > 1:
            level = each(sum, [level[at : at + BRANCHES] for at in range(0, len(level), BRANCHES)])
        check(level, [BRANCHES**DEPTH])

    yield from {
        "server": parameter_server,
        "rollouts": rollouts,
        "shuffle": shuffle,
        "tree": tree,
    }.items()
