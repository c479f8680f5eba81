"""64 batches through a PyTorch model of 100 MB."""

import torch
from on import runtime


def predict(model, seed):
    batch = torch.rand(32, 2048, generator=torch.Generator().manual_seed(seed))
    with torch.no_grad():
        return float(model(batch).abs().mean())


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Without this, the pool's children may hang in OpenMP.
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(6)))
    print(round(sum(runtime.each(predict, range(64), [model])), 3))
