"""Actor-critic on CartPole: `python examples/cartpole.py`. Needs gymnasium."""

import gymnasium
import numpy as np
import torch
from torch.distributions import Categorical

from netwrap import MLP, Component, NeuralNet
from netwrap.callbacks import Callback


def play(policy, n_episodes, discount=0.98):
    """Return a row (state, (action, return)) for each step, and the episodes' mean reward."""
    env, rows, total = gymnasium.make("CartPole-v1"), [], 0.0
    for _ in range(n_episodes):
        state, _ = env.reset(seed=np.random.randint(2**31))
        steps, fell, timed_out = [], False, False
        while not (fell or timed_out):
            with torch.no_grad():
                action = int(torch.multinomial(policy(torch.from_numpy(state)).softmax(0), 1))
            next_state, reward, fell, timed_out, _ = env.step(action)
            steps.append((state, action, reward))
            state, total = next_state, total + reward
        future = 0.0 if fell else 1.0  # returns are scaled so that balancing for ever is worth 1
        for state, action, reward in reversed(steps):
            future = (1 - discount) * reward + discount * future
            rows.append((state, (action, future)))
    return rows, total / n_episodes


class Buffer(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, _ = play(lambda state: torch.zeros(2), 1)  # fit sizes the networks from these

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    def __deepcopy__(self, memo):
        return self  # fit copies callbacks, and the copy must fill the buffer that fit reads


class Rollouts(Callback):
    def __init__(self, buffer, n_episodes=10, goal=300):
        self.buffer, self.n_episodes, self.goal = buffer, n_episodes, goal

    def on_epoch_begin(self, ctx):
        self.buffer.rows, reward = play(ctx.modules["module"], self.n_episodes)
        ctx.history.record("reward", reward)
        ctx.history.record("steps", len(self.buffer))
        if reward >= self.goal:
            ctx.stop()


class ActorCritic(NeuralNet):
    components = {"value": Component()}  # the critic; it shares the actor's optimizer

    def get_loss(self, logits, batch):
        action, future = batch.y
        error = future - self.value_(batch.X)[:, 0]
        advantage = (error - error.mean()).detach() / (error.detach().std(correction=0) + 1e-8)
        policy_loss = -(Categorical(logits=logits).log_prob(action) * advantage).mean()
        return {"loss": policy_loss + error.square().mean(), "value_loss": error.square().mean()}


def train(seed=0, **params):
    buffer = Buffer()
    networks = {"module__out_features": 2, "value": MLP, "value__out_features": 1}
    agent = ActorCritic(**networks, lr=0.005, batch_size=512, max_epochs=100, random_state=seed)
    return agent.set_params(callbacks=[Rollouts(buffer)], device="cpu", **params).fit(buffer)


if __name__ == "__main__":
    print("Mean reward of 100 new episodes:", play(train(verbose=1).module_, 100)[1])
