"""Where training's processes listen, and which of them may start CUDA."""

import os
import re
import shutil
import subprocess

import lightgbm
import numpy as np
import psutil
import pytest
import xgboost

from tests.support import eventually, run_script
from tests.train import direct
from tidegate import train

X = np.random.default_rng(0).random((500, 3))
STAND_IN_FOR_CUDA = """
#include <stdio.h>
#include <unistd.h>
__attribute__((constructor)) static void loaded(void) {
    dprintf(fileno(fopen("started-cuda", "a")), "%d\\n", getpid());
}
"""


def hosts_listening_at(port):
    found = (each.laddr for each in psutil.net_connections("tcp") if each.status == "LISTEN")
    return [address.ip for address in found if address.port == port]


def test_xgboost_workers_on_one_machine_listen_on_loopback(embedded):
    class Looks(xgboost.callback.TrainingCallback):
        def after_iteration(self, model, epoch, evals_log):
            found = (each for each in psutil.net_connections("tcp") if each.pid == os.getpid())
            train.report([each.laddr.ip for each in found if each.status == "LISTEN"])

    options = {"workers": 2, "min_workers": 2, "callbacks": [Looks()]}
    reports = train.fit({}, train.Dataset(X, X[:, 0]), 1, **options).reports
    assert [set(report.value) for report in reports] == [{"127.0.0.1"}] * 2


def test_lightgbm_workers_on_one_machine_listen_on_loopback(embedded, monkeypatch, tmp_path):
    """Rank 1 listens only until rank 0 has called, so rank 0 looks before it does."""
    booster = lightgbm.Booster

    def looks_first(params=None, *arguments, **keywords):
        ports = [int(each) for each in re.findall(r":(\d+)", (params or {}).get("machines", ""))]
        if ports and params["local_listen_port"] == ports[0]:
            eventually(lambda: hosts_listening_at(ports[1]))
            (tmp_path / "seen").write_text(" ".join(hosts_listening_at(ports[1])))
        return booster(params, *arguments, **keywords)

    monkeypatch.setattr(lightgbm, "Booster", looks_first)
    direct.fit({}, train.Dataset(X, X[:, 0]), 1, workers=2, library="lightgbm")
    assert (tmp_path / "seen").read_text() == "127.0.0.1"


@pytest.mark.skipif(not xgboost.build_info()["USE_CUDA"], reason="this XGBoost has no CUDA")
@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in needs a C compiler")
def test_cuda_starts_only_in_the_process_that_trains(tmp_path):
    """A process cannot use CUDA if it was forked from one that had started it."""
    build = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=STAND_IN_FOR_CUDA, text=True, check=True)
    program = """
        import os, numpy as np, tidegate, xgboost
        from tidegate import train

        class Tells(xgboost.callback.TrainingCallback):
            def after_iteration(self, model, epoch, evals_log):
                train.report((os.getpid(), os.getppid()))

        tidegate.init(num_gpus=1)
        x = np.random.default_rng(0).random((500, 3))
        evals = {"valid": train.Dataset(x[:99], x[:99, 0])}
        options = dict(gpus_per_worker=1, evals=evals, callbacks=[Tells()])
        result = train.fit({}, train.Dataset(x, x[:, 0]), 1, **options)
        assert result.history[0].metrics["valid-rmse"] < x[:, 0].std()
        print(*result.reports[0].value)
    """
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    trainer, holder = run_script(tmp_path, program, env=env, cwd=tmp_path).stdout.split()[-2:]
    starters = (tmp_path / "started-cuda").read_text().split()
    assert trainer in starters and holder not in starters


def test_two_workers_on_one_gpu_are_no_network_fault_to_restart_after(embedded):
    def refuses(scores, rows):
        raise xgboost.core.XGBoostError(
            "src/collective/comm.cu:97: Multiple processes within communication group running on "
            "same CUDA device is not supported."
        )

    with pytest.raises(xgboost.core.XGBoostError, match="gpus_per_worker=1"):
        train.fit({}, train.Dataset(X, X[:, 0]), 1, objective=refuses)
