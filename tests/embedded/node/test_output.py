import os

from tidegate.embedded import wire
from tidegate.embedded.node.output import OutputPipe
from tidegate.embedded.worker.output_tags import _mark


def test_mark_is_read_whole_wherever_a_full_pipe_cuts_it():
    data = b"before\n" + _mark(wire.MARK_WRITES, 0xAB, "render") + b"after\n"
    pipe = OutputPipe(1, is_stderr=False)
    try:
        for cut in range(1, len(data) - len(b"after\n")):
            found = []
            for piece in (data[:cut], data[cut:]):
                os.write(pipe.fd, piece)
                found += [(out.task, out.label, *out.lines) for out in pipe.read(7)]
            assert found == [(0, "", "before"), (0xAB, "render", "after")]
    finally:
        os.close(pipe.fd)
