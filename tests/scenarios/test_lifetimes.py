"""A program as a whole: its end, its children, and its notebook."""

import os

import pytest

import tidegate as tg
from tests.conformance.test_worker_process import Writer, apply, is_all_written, leave_open
from tests.support import eventually, run_script


@pytest.mark.parametrize("is_joined", [False, True], ids=["own cluster", "joined"])
def test_shutdown_waits_for_exit_handlers_and_files(is_joined, request, tmp_path, flag):
    if is_joined:
        request.getfixturevalue("cluster").add_node(num_cpus=2)
    else:
        tg.init(num_cpus=2)
    folders = [tmp_path / name for name in ("actor", "task", "busy")]
    for folder in folders:
        folder.mkdir()
    started = flag()

    def write_and_stay():
        leave_open(folders[2])
        started.set()
        eventually(bool, 100)

    writer = Writer.options(max_restarts=1).remote(folders[0])
    busy = apply.remote(write_and_stay)
    started.wait()
    tg.get([writer.__ray_ready__.remote(), apply.remote(leave_open, folders[1])])
    tg.shutdown()
    assert is_all_written(folders[0])
    assert is_all_written(folders[1])
    assert (folders[2] / "text").read_text() == "kept"
    del busy


def test_uncaught_refusal_of_a_write_is_explained(tmp_path):
    source = "import numpy, tidegate as tg; tg.get(tg.put(numpy.ones(3)))[0] = 2"
    assert "array = array.copy()" in run_script(tmp_path, source, status=1).stderr


def test_children_use_their_parents_handles_and_references(tmp_path):
    source = """
        import multiprocessing, warnings, tidegate as tg
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")  # From Python 3.12.

        class Shelf:
            def take(self, value):
                return value

        def use(shelf, refs, answers):
            taken = tg.get([shelf.take.remote(ref) for ref in refs])
            named = tg.get(tg.get_actor("shelf").take.remote(7))
            answers.put((list(map(len, taken)), list(map(len, tg.get(refs))), named))

        def through_a_child(method, shelf):
            refs = [tg.put("a"), tg.put(bytes(10**6)), shelf.take.remote("abc")]
            tg.get(refs)
            refs.append(tg.remote(num_cpus=0)(lambda: "ab").remote())
            context = multiprocessing.get_context(method)
            answers = context.SimpleQueue()
            child = context.Process(target=use, args=(shelf, refs, answers))
            child.start()
            child.join()
            assert child.exitcode == 0
            assert answers.get() == (sizes := [1, 10**6, 3, 2], sizes, 7)
            assert list(map(len, tg.get([shelf.take.remote(ref) for ref in refs]))) == sizes

        if __name__ == "__main__":
            tg.init(num_cpus=1)
            shelf = tg.remote(Shelf).options(name="shelf").remote()
            for method in ("fork", "spawn"):
                through_a_child(method, shelf)
                tg.get(tg.remote(through_a_child).remote(method, shelf))
    """
    assert run_script(tmp_path, source).stderr == ""


def test_workers_follow_autoreload(tmp_path):
    (tmp_path / "rates.py").write_text("def rate():\n    return 1\n")
    source = """
        import os, pathlib
        from IPython import InteractiveShell

        def run(cell):
            InteractiveShell.instance().run_cell(cell).raise_error()

        run("import tidegate as tg, rates; tg.init(num_cpus=1)")
        run("price = tg.remote(lambda: rates.rate()); assert tg.get(price.remote()) == 1")
        run("%load_ext autoreload\\n%autoreload 2")
        run("pass")
        file = pathlib.Path(__file__).with_name("rates.py")
        file.write_text("def rate():\\n    return 22\\n")
        os.utime(file, (file.stat().st_mtime + 5,) * 2)
        run("assert tg.get(price.remote()) == rates.rate() == 22")
    """
    run_script(tmp_path, source, env={**os.environ, "IPYTHONDIR": str(tmp_path)})
