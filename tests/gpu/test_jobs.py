"""Maps and actors on a real GPU, judged by a plain loop."""

import pytest

from tests.support import run_script

DRIVERS = pytest.mark.parametrize(
    "before", ["pass", "torch.ones(1, device='cuda')"], ids=["cold", "started"]
)


@DRIVERS
def test_model_is_loaded_once_and_gives_the_loops_results(tmp_path, before):
    program = f"""
        import os, torch, tidegate
        {before}

        class Embed:
            def __init__(self):
                self.weights = torch.arange(8.0, device="cuda")
                with open("loads", "a") as file:
                    file.write("x")

            def __call__(self, numbers):
                return torch.tensor(numbers, device="cuda")[:, None] * self.weights

        os.chdir({str(tmp_path)!r})
        rows = list(tidegate.imap(Embed, range(500), batch_size=64, num_gpus=1))
        assert os.path.getsize("loads") == 1
        assert torch.equal(torch.stack(rows), Embed()(list(range(500))))
        assert all(row.is_cuda and row.untyped_storage().nbytes() == 32 for row in rows)
    """
    run_script(tmp_path, program)


@pytest.mark.parametrize(
    "limit, take",
    [
        (
            "torch.cuda.set_per_process_memory_fraction(ROOM / torch.cuda.mem_get_info()[1])",
            "torch.ones(size, dtype=torch.uint8, device='cuda')",
        ),
        ("cupy.get_default_memory_pool().set_limit(size=ROOM)", "cupy.ones(size, cupy.uint8)"),
    ],
    ids=["torch", "cupy"],
)
def test_list_that_does_not_fit_is_halved_for_good(tmp_path, limit, take):
    program = f"""
        import {take.partition(".")[0]}, tidegate

        ROOM = 100 << 20

        class Model:
            def __init__(self):
                {limit}
                self.too_long = 0

            def __call__(self, numbers):
                size = len(numbers) << 23
                self.too_long += size > ROOM
                block = {take}
                return [(number * int(block[0]), self.too_long) for number in numbers]

        found = list(tidegate.imap(Model, range(2000), batch_size=32, num_gpus=1))
        assert [number for number, _ in found] == list(range(2000))
        assert 0 < found[-1][1] < 30, found[-1]
    """
    run_script(tmp_path, program)


@pytest.mark.parametrize(
    "kind, options", [("", ""), ("", "batch_size=4"), ("async", "max_concurrency=1")]
)
def test_item_that_breaks_the_cuda_context_fails_alone(tmp_path, kind, options):
    program = f"""
        import torch, tidegate

        class Lookup:
            def __init__(self):
                self.table = torch.arange(10, device="cuda")

            {f"{kind} def".strip()} __call__(self, index):
                return self.table[torch.tensor(index, device="cuda")[None]][0].tolist()

        options = dict(num_gpus=1, max_retries=1, return_exceptions=True, {options})
        found = tidegate.imap(Lookup, [1, 2, 99, 3, 4], **options)
        found = [None if isinstance(each, Exception) else each for each in found]
        assert found == [1, 2, None, 3, 4], found
    """
    run_script(tmp_path, program)


def test_seed_holds_on_the_gpu(tmp_path):
    program = """
        import torch, tidegate

        class Draw:
            def __call__(self, item):
                return float(torch.rand(1, device="cuda"))

        def drawn(share):
            return list(tidegate.imap(Draw, range(200), seed=7, num_gpus=share))

        alone = drawn(1)
        assert alone == drawn(0.5) and len(set(alone)) == 200
    """
    run_script(tmp_path, program)


def test_stages_that_each_want_the_whole_gpu_take_turns(tmp_path):
    program = """
        import torch, tidegate

        class Double:
            def __call__(self, number):
                return int(torch.tensor(number, device="cuda") * 2)

        tidegate.init(num_gpus=1)
        first = tidegate.imap(Double, range(20), num_gpus=1)
        assert list(tidegate.imap(Double, first, num_gpus=1)) == list(range(0, 80, 4))
    """
    run_script(tmp_path, program)


def test_cache_tells_tensors_on_the_gpu_apart(tmp_path):
    program = f"""
        import os, sys, torch, tidegate

        os.chdir({str(tmp_path)!r})
        weights = torch.full((4,), float(os.environ["WEIGHT"]), device="cuda")

        def scaled(number):
            with open("calls", "a") as file:
                file.write("x")
            return float((weights * number).sum())

        found = tidegate.imap(scaled, range(3), num_gpus=1, max_calls=0, cache="kept")
        print(list(found), os.path.getsize("calls"))
    """

    def said(weight):
        return run_script(tmp_path, program.replace('os.environ["WEIGHT"]', weight)).stdout.strip()

    assert said("1") == said("1") == "[0.0, 4.0, 8.0] 3"
    assert said("2") == "[0.0, 8.0, 16.0] 6"


def test_equal_calls_that_draw_on_the_gpu_are_kept_apart(tmp_path):
    program = f"""
        import torch, tidegate

        def draw(item):
            return float(torch.rand(1, device="cuda"))

        options = dict(num_gpus=1, max_calls=0, cache={str(tmp_path / "kept")!r})
        found = list(tidegate.imap(draw, [0] * 50, **options))
        assert len(set(found)) == 50, found
        assert found == list(tidegate.imap(draw, [0] * 50, **options))
    """
    run_script(tmp_path, program)


def test_checkpoint_restores_tensors_and_the_gpus_generator(tmp_path):
    program = f"""
        import os, signal, torch, tidegate

        class Walk:
            def __init__(self):
                torch.manual_seed(3)
                self.place = torch.zeros(4, device="cuda")

            def step(self):
                self.place += torch.rand(4, device="cuda")
                return os.getpid(), self.place.tolist()

        kept = tidegate.remote(num_gpus=1, checkpoint_dir={str(tmp_path / "kept")!r})(Walk).remote()
        places = []
        for step in range(6):
            pid, place = tidegate.get(kept.step.remote())
            places.append(place)
            if step == 2:
                os.kill(pid, signal.SIGKILL)
        plain = Walk()
        assert places == [plain.step()[1] for _ in range(6)]
    """
    run_script(tmp_path, program)


@DRIVERS
def test_pool_and_executor_can_use_cuda(tmp_path, before):
    program = f"""
        import torch
        from tidegate.util import Executor
        from tidegate.util.multiprocessing import Pool
        {before}

        def total(size):
            return int(torch.ones(size, device="cuda").sum())

        with Pool(2) as pool, Executor(2) as executor:
            assert pool.map(total, range(4)) == list(executor.map(total, range(4))) == [0, 1, 2, 3]
    """
    run_script(tmp_path, program)
