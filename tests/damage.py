"""Seeded damage to a file's bytes, for fuzzing its reader."""

import os
import random

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 400))


def damaged(data, seed):
    """Return `data` with bits flipped, a run overwritten, dropped or repeated, or its end cut."""
    rng, data = random.Random(seed), bytearray(data)
    used = [at for at, byte in enumerate(data) if byte]  # Most of a database's page is empty.
    for _ in range(rng.choice([1, 1, 2, 8])):
        at, size = min(rng.choice(used), len(data) - 1), rng.choice([1, 4, 16, 500])
        match rng.choice(["flip"] * 6 + ["noise", "zeros", "ones", "drop", "repeat", "cut"]):
            case "flip":
                data[at] ^= 1 << rng.randrange(8)
            case "noise":
                data[at : at + size] = rng.randbytes(size)
            case "zeros":
                data[at : at + size] = bytes(size)
            case "ones":
                data[at : at + size] = b"\xff" * size
            case "drop":
                del data[at : at + size]
            case "repeat":
                data[at:at] = data[at : at + size]
            case "cut":
                del data[at:]
        if not data:
            break
    return bytes(data)
