from tests.support import MIB
from tidegate.embedded import wire
from tidegate.embedded.node.store import Reader, Store


def test_head_hears_of_a_copy_before_it_hears_of_its_end(tmp_path):
    """Or it would send readers, for ever, to a copy that is gone."""
    told, reader = [], Reader()
    store = Store(wire.NodeConfig((), (), 4 * MIB, None, {}, str(tmp_path)), told.append)
    store.create(reader, 1, 3 * MIB)
    store.seal_copy(reader, 1, 0, keep=False)
    assert store.adopt(1, keep=False)
    assert store.try_read(reader, 1)
    store.unpin(reader, [1])
    store.create(reader, 2, 3 * MIB)
    assert not store.adopt(1, keep=False)
    assert list(map(type, told)) == [wire.Copied, wire.Copied, wire.CopyGone]
