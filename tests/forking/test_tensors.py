import pytest

import tidegate as tg
from tests.embedded.checks import assert_nothing_is_kept
from tests.support import MIB
from tidegate._os.meminfo import anonymous_bytes

torch = pytest.importorskip("torch")


def test_tensors_keep_their_kind_and_no_write_changes_the_stored_object(embedded):
    large = torch.arange(100_000.0).reshape(100, -1)
    tensors = [
        large,
        large.T,
        large[3:, ::2],
        large.to(torch.bfloat16),
        large.to(torch.float8_e4m3fn),
        torch.nn.Parameter(large.clone()),
        large.to_sparse(),
        torch.ones(3, dtype=torch.bool),
        torch.empty(0),
    ]
    for tensor in tensors:
        ref = tg.put(tensor)
        first, second = tg.get(ref), tg.get(ref)
        assert (type(first), first.dtype, first.layout) == (
            type(tensor),
            tensor.dtype,
            tensor.layout,
        )
        assert first.requires_grad == tensor.requires_grad
        first.detach().zero_()
        for other in (second, tg.get(ref)):
            assert torch.equal(other.to_dense().float(), tensor.to_dense().float())
    del ref, first, second, other
    assert_nothing_is_kept()


@pytest.mark.parametrize("store", ["200MB", "10MB"], ids=["in memory", "on disk"])
def test_reader_takes_no_copy_until_it_writes(store):
    tg.init(num_cpus=1, object_store_memory=store)
    ref = tg.put({"weights": torch.ones(20 * MIB)})

    @tg.remote
    def read_then_write(refs):
        import os

        before = anonymous_bytes(os.getpid())
        weights = tg.get(refs[0])["weights"]
        total, after_reading = int(weights.max()), anonymous_bytes(os.getpid())
        weights += 1
        return total, after_reading - before, anonymous_bytes(os.getpid()) - before, torch.float32

    for _ in range(2):
        total, read_bytes, written_bytes, _ = tg.get(read_then_write.remote([ref]))
        assert total == 1
        assert read_bytes < 20 * MIB < 70 * MIB < written_bytes
