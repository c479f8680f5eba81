"""A shuffle of 400 MB in 8 by 8 pieces: through the store, or else through files."""

import tempfile

import numpy as np
from on import runtime

PARTS, ROWS = 8, 6_250_000


def split(part):
    keys = np.arange(part * ROWS, (part + 1) * ROWS)
    return [np.ascontiguousarray(keys[target::PARTS]) for target in range(PARTS)]


def merge(*pieces):
    return int(np.concatenate(pieces).sum())


def split_to_files(folder, part):
    for target, piece in enumerate(split(part)):
        np.save(f"{folder}/{part}-{target}", piece)


def merge_files(folder, target):
    return merge(*(np.load(f"{folder}/{part}-{target}.npy") for part in range(PARTS)))


if __name__ == "__main__" and hasattr(runtime, "api"):
    api = runtime.api
    runtime.start()
    splitter, merger = api.remote(num_returns=PARTS)(split), api.remote(merge)
    pieces = [splitter.remote(part) for part in range(PARTS)]
    print(api.get([merger.remote(*column) for column in zip(*pieces, strict=True)]))
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        runtime.each(split_to_files, range(PARTS), [folder])
        print(runtime.each(merge_files, range(PARTS), [folder]))
