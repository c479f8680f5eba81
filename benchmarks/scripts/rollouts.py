"""Ten updates of a PyTorch policy, each from rollouts of 4 actors, or of 4 calls."""

import numpy as np
import torch
from on import runtime


def new_policy():
    layers = torch.nn.Linear(8, 256), torch.nn.Tanh(), torch.nn.Linear(256, 256), torch.nn.Tanh()
    return torch.nn.Sequential(*layers, torch.nn.Linear(256, 2))


class Runner:
    def __init__(self):
        self.policy = new_policy()

    def roll_out(self, weights, seed):
        self.policy.load_state_dict(weights)
        state, reward = np.random.default_rng(seed).random(8, np.float32), 0.0
        with torch.no_grad():
            for _ in range(500):
                action = int(self.policy(torch.from_numpy(state)).argmax())
                state = np.roll(state, 1 + action)
                reward += float(state[0])
        return reward


def roll_out(weights, seed):
    return Runner().roll_out(weights, seed)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Without this, the pool's children may hang in OpenMP.
    policy, api, total = new_policy(), getattr(runtime, "api", None), 0.0
    if api:
        runtime.start()
        runners = [api.remote(Runner).remote() for _ in range(4)]
    for update in range(10):
        seeds = range(4 * update, 4 * update + 4)
        if api:
            weights = api.put(policy.state_dict())
            calls = zip(runners, seeds, strict=True)
            rewards = api.get([runner.roll_out.remote(weights, seed) for runner, seed in calls])
        else:
            rewards = runtime.each(roll_out, seeds, [policy.state_dict()])
        total += sum(rewards)
        policy[0].bias.data += 1e-4 * (update % 3)
    print(round(total))
