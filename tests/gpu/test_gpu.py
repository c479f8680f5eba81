import os

import pytest

from tests.support import needs_namespace, run_script


@pytest.mark.parametrize("binding", ["pass", "sys.modules['pynvml'] = None"], ids=["nvml", "bare"])
def test_detection_agrees_with_cuda(tmp_path, binding):
    program = f"""
        import sys
        {binding}
        import torch, tidegate
        from tidegate._os.gpus import accelerator_type

        found = tidegate.cluster_resources()
        assert found["GPU"] == torch.cuda.device_count() > 0
        assert f"accelerator_type:{{accelerator_type(torch.cuda.get_device_name(0))}}" in found
    """
    run_script(tmp_path, program)


@pytest.mark.parametrize("length", [8, 36])
def test_task_gets_the_gpu_that_a_uuid_names(tmp_path, length):
    ask = "import torch; print(torch.cuda.get_device_properties(0).uuid)"
    uuid = run_script(tmp_path, ask).stdout.strip()
    program = """
        import torch, tidegate

        @tidegate.remote(num_gpus=1)
        def which():
            return str(torch.cuda.get_device_properties(0).uuid)

        assert tidegate.cluster_resources()["GPU"] == 1
        print(tidegate.get(which.remote()))
    """
    env = os.environ | {"CUDA_VISIBLE_DEVICES": f"GPU-{uuid[:length]}"}
    assert run_script(tmp_path, program, env=env).stdout.strip() == uuid


def test_cupy_waits_for_a_free(tmp_path):
    program = """
        import threading, cupy
        from tidegate.memory import CupyAllocator

        pool = cupy.cuda.MemoryPool()
        pool.set_limit(size=96 << 20)
        cupy.cuda.set_allocator(CupyAllocator(pool))
        held = [cupy.ones(64 << 20, cupy.uint8)]
        threading.Timer(0.2, held.clear).start()
        assert int(cupy.ones(64 << 20, cupy.uint8).sum()) == 64 << 20
    """
    run_script(tmp_path, program)


def test_torch_runs_the_step_again(tmp_path):
    program = """
        import threading, torch
        from tidegate.memory import retry_on_oom

        torch.cuda.set_per_process_memory_fraction((96 << 20) / torch.cuda.mem_get_info()[1])
        tries = []

        @retry_on_oom
        def step():
            tries.append(1)
            return torch.ones(64 << 20, dtype=torch.uint8, device="cuda")

        held = [step()]
        threading.Timer(1, held.clear).start()
        assert len(step()) == 64 << 20 and len(tries) > 2
    """
    run_script(tmp_path, program)


@pytest.mark.parametrize(
    "before", ["pass", "torch.cuda.is_available()", "torch.ones(1, device='cuda')"]
)
def test_warm_workers_can_use_cuda_whatever_the_driver_did(tmp_path, before):
    program = f"""
        import torch, tidegate
        {before}
        tidegate.init(num_cpus=2)

        @tidegate.remote(num_gpus=0.5)
        def total(size):
            return int(torch.ones(size, device="cuda").sum()), torch.cuda.device_count()

        assert tidegate.get([total.remote(n) for n in range(4)]) == [(n, 1) for n in range(4)]
    """
    run_script(tmp_path, program)


@pytest.mark.parametrize("evals", ["None", "{'valid': train.Dataset(valid, 'y')}"])
def test_training_on_a_gpu_outlives_a_death(tmp_path, evals):
    needs_namespace()
    program = f"""
        import sys
        sys.path.append({os.getcwd()!r})
        import xgboost
        from sklearn.metrics import roc_auc_score
        from tests.train.faults import Faults
        from tests.train.helpers import BINARY, kinds, make_table
        from tidegate import train

        class IsOnTheGpu(xgboost.callback.TrainingCallback):
            def after_iteration(self, model, epoch, evals_log):
                assert '"device":"cuda' in model.save_config()

        callbacks = [IsOnTheGpu(), Faults({str(tmp_path)!r}, {{5: 0}}, 0)]
        data, valid = train.Dataset(make_table(), "y"), make_table(seed=1)
        options = dict(gpus_per_worker=1, callbacks=callbacks, evals={evals})
        result = train.fit(BINARY, data, 20, **options)
        assert "death" in kinds(result) and len(result.history) == 20
        assert roc_auc_score(valid["y"], train.predict(result.model, valid)) > 0.9
    """
    run_script(tmp_path, program)


def test_two_training_workers_on_one_gpu_are_refused_at_once(tmp_path):
    needs_namespace()
    program = """
        import numpy as np, tidegate
        from tidegate import train

        tidegate.init(num_gpus=1)
        x = np.random.default_rng(0).random((500, 3))
        train.fit({}, train.Dataset(x, x[:, 0]), 2, workers=2, min_workers=2, gpus_per_worker=0.5)
    """
    said = run_script(tmp_path, program, status=1).stderr
    assert "gpus_per_worker=1" in said and "max_restarts" not in said


def test_training_on_a_gpu_gives_plain_xgboosts_model(tmp_path):
    needs_namespace()
    program = """
        import numpy as np, xgboost
        from tidegate import train

        x = np.random.default_rng(0).normal(size=(20_000, 8)).astype("float32")
        y = (x[:, 0] * x[:, 1] + x[:, 2] > 0).astype("float32")
        params = {"objective": "binary:logistic", "max_depth": 5}
        ours = train.fit(params, train.Dataset(x, y), 20, gpus_per_worker=1).model
        few, many = train.predict(ours, x[:50]), train.predict(ours, x)
        plain = xgboost.train(params | {"device": "cuda"}, xgboost.QuantileDMatrix(x, y), 20)
        expected = plain.predict(xgboost.DMatrix(x))
        np.testing.assert_allclose(few, many[:50], atol=1e-6)
        np.testing.assert_allclose(train.predict(plain, x), expected, atol=1e-6)
        np.testing.assert_allclose(train.predict(plain, x[:50]), expected[:50], atol=1e-6)
        np.testing.assert_allclose(many, expected, atol=1e-5)
    """
    run_script(tmp_path, program)
