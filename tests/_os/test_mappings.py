"""Copy-on-write views of stored objects."""

from tests.support import run_script


def test_object_can_be_read_again_after_its_view_was_collected_with_a_cycle(tmp_path):
    source = """
        import gc, pickle, tidegate as tg
        tg.init(num_cpus=1)
        ref = tg.put(pickle.PickleBuffer(b"x" * 1_000_000))
        cycle = [tg.get(ref)]
        cycle.append(cycle)
        del cycle
        gc.collect()
        assert tg.get(ref) == b"x" * 1_000_000
    """
    run_script(tmp_path, source)
