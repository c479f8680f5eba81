import sys

import pytest

from tests.support import run_script


@pytest.mark.skipif(sys.version_info < (3, 15), reason="`lazy import` came with Python 3.15")
def test_lazy_imports_reach_workers_and_count_in_keys(tmp_path):
    program = """
        lazy import json, helper
        lazy from fractions import Fraction
        import tidegate

        print(*tidegate.get(tidegate.remote(lambda: (json.dumps([1]), Fraction(1, 2))).remote()))
        print(*tidegate.imap(lambda item: helper.rate(), [frozendict(a={1})], cache="kept"))
    """
    for rate in (1, 22):
        (tmp_path / "helper.py").write_text(f"def rate(): return {rate}")
        done = run_script(tmp_path, program, cwd=tmp_path)
        assert (done.stdout, done.stderr) == (f"[1] 1/2\n{rate}\n", "")
