"""LightGBM's part in elastic training."""

from __future__ import annotations

import contextlib
import os
import pickle
import re
import socket
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import lightgbm
import numpy as np

from tidegate.exceptions import TidegateWarning
from tidegate.train._attempt import TRAIN, Attempt, Recipe, Score, Step, column, weight_of
from tidegate.train._schema import Block, Schema, safe_name

# LightGBM saves no attributes, but it does keep the text of this parameter, which it never uses.
_SCHEMA_LINE = re.compile(r"^\[data: (?:tidegate-([0-9a-f]+))?.*\]$", re.MULTILINE)
_FIXED_BINS = {"min_data_in_bin": 1, "feature_pre_filter": False, "enable_bundle": False}
_OURS = {
    "rounds=": "num_iterations num_iteration n_iter num_tree num_trees num_round num_rounds "
    "nrounds num_boost_round n_estimators max_iter",
    "early_stopping_rounds=": "early_stopping_round early_stopping_rounds early_stopping "
    "n_iter_no_change",
    "workers=": "machines num_machines tree_learner local_listen_port machine_list_filename",
    "the dataset's categorical=": "categorical_feature cat_feature categorical_column",
    "scale_pos_weight": "is_unbalance unbalance unbalanced_sets",
}
_NETWORK = (
    "machines",
    "num_machines",
    "tree_learner",
    "local_listen_port",
    "machine_list_filename",
)
_READ = ("boosting", "linear_tree", "max_bin", "objective", "num_class", "num_threads", "verbosity")


def _aliases(name: str) -> list[str]:
    """Return all names of a parameter, in LightGBM's order of precedence."""
    return list(lightgbm.basic._ConfigAliases.get_sorted(name))


def _under_main_names(given: dict[str, Any]) -> dict[str, Any]:
    """Spell what we read in one way, and leave out what we set."""
    params = dict(given)
    for name in (*_READ, *_FIXED_BINS, *_NETWORK):
        values = [params.pop(alias) for alias in _aliases(name) if alias in params]
        if values and name in _READ:
            params[name] = values[0]
    return params


def _is_on(switch: Any) -> bool:
    return str(switch).lower() not in ("false", "-", "0", "none")


def check(params: dict[str, Any]) -> int:
    for instead, names in _OURS.items():
        for name in params.keys() & names.split():
            raise ValueError(f"The parameter {name} cannot be honoured here. Use {instead}.")
    for name in (*_FIXED_BINS, *_NETWORK):
        for alias in params.keys() & _aliases(name):
            if params[alias] != _FIXED_BINS.get(name):
                text = f"{alias} has no effect: elastic training sets {name} itself. Leave it out."
                warnings.warn(text, TidegateWarning, stacklevel=3)
    params = _under_main_names(params)
    boosting = params.get("boosting", "gbdt")
    if boosting not in ("gbdt", "gbrt", "goss") or _is_on(params.get("linear_tree")):
        raise ValueError("Elastic training needs boosting='gbdt' or 'goss', and no linear_tree.")
    return int(params.get("max_bin", 255))


def check_start(model: bytes) -> None:
    if b"\naverage_output\n" in model:
        raise ValueError(
            "start_from is a random forest, whose trees are averaged. Rounds can be added only to "
            "a boosted model."
        )


def meeting_point(host: str, rank: int, world_size: int) -> Any:
    with socket.socket() as probe:
        probe.bind((host, 0))
        return host, probe.getsockname()[1]


def is_network_error(error: BaseException) -> bool:
    ours = isinstance(error, lightgbm.basic.LightGBMError)
    return ours and bool(re.search(r"(?i)socket|binding port|connect", str(error)))


def compact(recipe: Recipe, block: Block) -> Block:
    return block  # Its bins end between the edges, and it resumes from the exact values.


def _initial_score(recipe: Recipe, params: dict[str, Any]) -> Any:
    """Have LightGBM work it out from the sample: a tree that cannot split is just that score."""
    sample, x = recipe.sample, np.zeros((len(recipe.sample.label), 1))
    if re.search("rank|ndcg", str(params.get("objective"))):
        return np.zeros(1)
    if not _is_on(params.get("boost_from_average", True)):
        return np.zeros(int(params.get("num_class", 1)))
    kept = ("objective", "num_class", "alpha", "sigmoid", "reg_sqrt")
    quiet = {"verbosity": -1, "num_threads": 1}
    settings = {name: params[name] for name in kept if name in params} | quiet
    booster = lightgbm.train(settings, lightgbm.Dataset(x, sample.label, weight=sample.weight), 1)
    return np.ravel(booster.predict(x[:1], raw_score=True))


def _dataset(
    recipe: Recipe, params: dict[str, Any], blocks: list[Block], reference: Any, start: Any
) -> Any:
    schema, x = recipe.schema, [block.x for block in blocks]
    score = None
    if start is not None:
        score = np.concatenate([start(block.x) for block in blocks])
        margin = column(blocks, "margin")
        score = score if margin is None else score + margin
    if hasattr(x[0], "nnz"):
        import scipy.sparse

        x = scipy.sparse.vstack(x, "csr")
    return lightgbm.Dataset(
        x,
        column(blocks, "label"),
        reference,
        column(blocks, "weight"),
        column(blocks, "group_sizes"),
        score,
        [safe_name(name) for name in schema.features] if schema.named else "auto",
        [index for index, name in enumerate(schema.features) if name in schema.categories],
        params,
    ).construct()


def boost(recipe: Recipe, attempt: Attempt, data: dict[str, list[Block]]) -> Iterator[Step]:
    objective, metric, callbacks = pickle.loads(recipe.user_code)
    params: dict[str, Any] = {"verbosity": -1, "num_threads": recipe.threads}
    params |= _under_main_names(recipe.params) | _FIXED_BINS
    params |= {"objective": "none"} if objective else {}
    earlier = load(attempt.model, None) if attempt.model else None
    intercept = np.zeros(int(params.get("num_class", 1)))
    if earlier is None and not objective and data[TRAIN][0].margin is None:
        intercept = _initial_score(recipe, params)

    def start(x: Any) -> Any:
        if earlier is None:
            return np.tile(intercept, (x.shape[0], 1)).squeeze(1 if len(intercept) == 1 else ())
        return earlier.predict(x, raw_score=True, num_threads=recipe.threads)

    # Built before the network, so that no worker finds bins in its own rows.
    reference = _dataset(recipe, params, [Block(recipe.edges)], None, None)
    sets = {n: _dataset(recipe, params, b, reference, start) for n, b in data.items() if b}
    weights = {name: weight_of(data[dataset]) for name, dataset in recipe.evals.items()}
    if attempt.world_size > 1:
        params |= {
            "tree_learner": "data",
            "pre_partition": True,
            "machines": ",".join(f"{host}:{port}" for host, port in attempt.rendezvous),
            "num_machines": attempt.world_size,
            "local_listen_port": attempt.rendezvous[attempt.rank][1],
        }
    with _silenced():  # The thread that listens for peers ignores `verbosity`.
        booster = lightgbm.Booster(params, sets[TRAIN])
    if earlier is not None:  # So that callbacks see the whole model. Python has no name for this.
        lightgbm.basic._LIB.LGBM_BoosterMerge(booster._handle, earlier._handle)
    own = [name for name, dataset in recipe.evals.items() if dataset == TRAIN]
    for name, dataset in recipe.evals.items():
        if dataset != TRAIN and dataset in sets:
            booster.add_valid(sets[dataset], name)
    callbacks.sort(key=lambda callback: getattr(callback, "order", 0))

    def call_back(done: int, results: Any) -> bool:
        seen = lightgbm.callback.CallbackEnv(booster, params, done, 0, recipe.rounds, results)
        try:
            for callback in callbacks:
                if bool(getattr(callback, "before_iteration", False)) == (results is None):
                    callback(seen)
        except lightgbm.callback.EarlyStopException:
            return True
        return False

    for done in range(attempt.done, recipe.rounds):
        if call_back(done, None):
            return
        index = booster.current_iteration()
        booster.update(fobj=objective)
        if not index:
            _add_intercept(booster, intercept)
        results: list[Any] = [
            (name, *row[1:]) for name in own for row in booster.eval_train(metric)
        ]
        results += booster.eval_valid(metric)
        stop = call_back(done, results)
        piece = booster.model_to_string(1, index, "split").encode()
        yield (
            piece,
            [Score(of, title, value, weights[of], up) for of, title, value, up, *_ in results],
            stop,
        )
        if stop:
            return


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    saved = os.dup(1)
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _add_intercept(booster: Any, intercept: Any) -> None:
    """Move the initial score into the first trees, where LightGBM itself keeps it."""
    for tree, dumped in enumerate(booster.dump_model(1)["tree_info"]):
        for leaf in range(dumped["num_leaves"]):
            booster.set_leaf_output(
                tree, leaf, booster.get_leaf_output(tree, leaf) + intercept[tree]
            )


def merge(pieces: list[bytes]) -> bytes:
    trees = []
    for piece in pieces:
        body, _, footer = piece.decode().partition("end of trees\n")
        header, *found = re.split(r"(?m)^Tree=\d+\n", body)
        trees += found
    header = re.sub(r"(?m)^tree_sizes=.*\n", "", header)
    # Whoever goes on training from this model must not try to join our workers.
    footer = re.sub(
        r"(?m)^\[(machines|num_machines|tree_learner|local_listen_port): .*\n", "", footer
    )
    numbered = "".join(f"Tree={number}\n{tree}" for number, tree in enumerate(trees))
    return f"{header}{numbered}end of trees\n{footer}".encode()


def dump(model: Any) -> bytes:
    return str(model.model_to_string()).encode()


def load(model: bytes, schema: Schema | None) -> Any:
    text = model.decode()
    if schema is not None:
        text = _SCHEMA_LINE.sub(f"[data: tidegate-{schema.dumps().encode().hex()}]", text)
    booster = lightgbm.Booster(model_str=text)
    if schema is not None and schema.categories:
        booster.pandas_categorical = list(schema.categories.values())
    return booster


def schema_of(model: Any) -> Schema:
    line = _SCHEMA_LINE.search(model.model_to_string(1))
    if line and line[1]:
        return Schema.loads(bytes.fromhex(line[1]).decode())
    if model.pandas_categorical:
        raise ValueError("This model's categories were not coded by tidegate. Use its own predict.")
    names = model.feature_name()
    return Schema(names, names[0] != "Column_0", {})


def predictor(model: Any, margin: bool, **keywords: Any) -> Callable[[Block], Any]:
    def predict(block: Block) -> Any:
        if block.margin is None:
            return model.predict(block.x, raw_score=margin, **keywords)
        if not margin:
            raise ValueError("LightGBM can add a margin only to raw scores. Give margin=True")
        return model.predict(block.x, raw_score=True, **keywords) + block.margin

    return predict
