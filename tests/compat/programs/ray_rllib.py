"""RLlib: PPO and DQN with remote runners, a runner's death, and saving and restoring."""

import os
import signal
import tempfile

import ray
from ray.rllib.algorithms import Algorithm
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig


def build(config):
    config = config.environment("CartPole-v1").env_runners(num_env_runners=1).debugging(seed=0)
    config = config.fault_tolerance(delay_between_env_runner_restarts_s=0)
    config = config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=64)
    return config.rl_module(model_config={"fcnet_hiddens": [8]}).build_algo()


def pids_of(algorithm):
    return algorithm.env_runner_group.foreach_env_runner(
        lambda _: os.getpid(), local_env_runner=False
    )


def weights_of(algorithm):
    return [each.tolist() for each in algorithm.get_module().get_state().values()]


ray.init(num_cpus=2, include_dashboard=False)
ppo = build(PPOConfig().training(train_batch_size_per_learner=128, minibatch_size=64, num_epochs=1))
print("=>", ppo.train()["env_runners"]["episode_return_mean"] > 8)

(dead,) = pids_of(ppo)
os.kill(dead, signal.SIGKILL)
while pids_of(ppo) in ([], [dead]):
    ppo.train()
print("=>", len(pids_of(ppo)))

with tempfile.TemporaryDirectory() as folder:
    ppo.save_to_path(folder)
    saved = weights_of(ppo)
    ppo.stop()
    ppo = Algorithm.from_checkpoint(folder)
    print(
        "=>", weights_of(ppo) == saved, ppo.train()["learners"]["default_policy"]["total_loss"] > 0
    )
    ppo.stop()

dqn = build(DQNConfig().training(num_steps_sampled_before_learning_starts=32))
result = dqn.train()
print("=>", int(result["num_env_steps_sampled_lifetime"]), "default_policy" in result["learners"])
dqn.stop()
