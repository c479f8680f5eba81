import pickle

import pytest

from tidegate.serialization.attachments import PlainPickler


def test_an_interrupted_value_is_not_taken_for_the_next():
    def interrupt():
        raise KeyboardInterrupt

    pickler = PlainPickler()
    pickler._forget = interrupt
    with pytest.raises(KeyboardInterrupt):
        pickler.dumps(["first"])
    assert pickle.loads(pickler.dumps(["second"])) == ["second"]
