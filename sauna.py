"""SAUNA: PPO that rejects the transitions whose predicted variance explained (Vex) is small.

"Only Relevant Information Matters: Filtering Out Noisy Samples to Boost RL",
Yannis Flet-Berliac and Philippe Preux, IJCAI 2020. Read this file beside the paper.

    python sauna.py --env Walker2d-v4                   train
    python sauna.py --env Walker2d-v4 --rho 0 --c2 0    train plain PPO
    python sauna.py --play runs/NAME                    replay

Part 1 is the whole learning algorithm, with the lines of Algorithm 1 tagged by number. You can
stop there. Part 2 runs it: speed helpers, environments, the run directory, the command line.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from heapq import heappop, heappush, heappushpop
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, TypeVar

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

Array = np.ndarray
Value = TypeVar("Value")

# ==================================================================================================
# PART 1. THE PAPER
# ==================================================================================================

# ---- Hyperparameters (§5.1): the paper's two, and PPO's from Schulman et al. 2017 ----------------


def define_flag(default: Value, help: str, low: float = 0, high: float = math.inf) -> Value:
    """A field of Config, with its help text and its valid range. Every field becomes a flag."""
    return field(default=default, metadata={"help": help, "range": (low, high)})


@dataclass(frozen=True)
class Config:
    env: str | Callable[..., gym.Env] = define_flag("Walker2d-v4", "Gymnasium id, or module:Id-v0")
    env_kwargs: dict[str, object] | None = define_flag(None, "JSON object for gymnasium.make")
    steps: int = define_flag(1_000_000, "number of env.step calls, rejected ones included", 1, 1e12)
    seed: int = define_flag(1, "random seed; repeats the run on the same machine", 0, 2**32)

    rho: float = define_flag(0.3, "filter threshold in line 8; 0 accepts every transition")
    c2: float = define_flag(0.5, "coefficient of the Vex loss, Eq. 8")

    batch_size: int = define_flag(2048, "T: accepted transitions per iteration", 1, 1e6)
    minibatch_size: int = define_flag(64, "transitions per gradient step", 1, 1e6)
    epochs: int = define_flag(10, "passes over each batch", 1, 1000)
    lr: float = define_flag(3e-4, "Adam's initial learning rate", 0, 1)
    lr_decay: bool = define_flag(True, "decay the learning rate linearly to 0")
    gamma: float = define_flag(0.99, "discount factor", 0, 1)
    lam: float = define_flag(0.95, "GAE's lambda; 1 gives the paper's discounted returns", 0, 1)
    clip: float = define_flag(0.2, "delta in Eq. 3: clip range of the probability ratio", 0, 1)
    c1: float = define_flag(0.5, "coefficient of the value loss, Eq. 7")
    entropy: float = define_flag(0.0, "coefficient of an entropy bonus (the paper has none)")
    max_grad_norm: float = define_flag(0.5, "maximum global L2 norm for gradient clipping", 1e-6)
    sigma: float = define_flag(1.0, "initial standard deviation of a Gaussian policy", 1e-3, 10)
    recompute: bool = define_flag(False, "recompute advantages and returns before each epoch")

    hidden: Sequence[int] = define_flag((64, 64), "widths of the hidden layers", 1, 4096)
    shared: bool = define_flag(False, "one trunk for the policy, value and Vex heads (section 4.2)")
    actors: int = define_flag(1, "number of environments that fill each batch", 1, 1024)

    compile: bool = define_flag(False, "compile the loss and its gradient; needs a C++ compiler")
    out: str | Path | None = define_flag(None, "run directory; None creates one under runs/")

    def __post_init__(self) -> None:
        validate_config(self)


# ---- Normalization: the paper is silent on it, but PPO learns poorly without it ------------------


class RunningMoments(nn.Module):
    """The mean and standard deviation of all samples so far. Buffers are saved, but not trained."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(shape, dtype=torch.float64))
        self.std = nn.Buffer(torch.ones(shape, dtype=torch.float64))
        self.count = nn.Buffer(torch.zeros((), dtype=torch.float64))

    def update(self, samples: Array) -> None:
        """Merge the moments of each chunk with those so far, by the law of total variance."""
        for chunk in split_into_chunks(samples):
            x = torch.from_numpy(chunk).double()
            self.count.add_(len(x))
            weight, shift = len(x) / self.count.item(), x.mean(0) - self.mean
            variance = (1 - weight) * (self.std**2 + weight * shift**2) + weight * x.var(0, False)
            self.mean.add_(weight * shift)
            self.std.copy_(variance.sqrt().clamp(min=1e-12))  # or a constant would divide by 0


class ObservationNormalizer(RunningMoments):
    """Standardizes each feature of a state, and clips outliers at 10 standard deviations."""

    def forward(self, states: Tensor) -> Tensor:
        return ((states - self.mean) / self.std).clip(-10.0, 10.0)


class RewardNormalizer(RunningMoments):
    """Divides rewards by the standard deviation of G ← γ·G + r, so that V is near 1 on any task.

    No mean is subtracted: that would reward the agent for ending episodes, or for prolonging them.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gamma, self.running_returns = config.gamma, [0.0] * config.actors  # G of each actor

    def forward(self, rollout: "Step") -> Array:
        returns, dones = [], (rollout.terminated | rollout.truncated).tolist()
        for reward, done, actor in zip(rollout.reward.tolist(), dones, rollout.actor.tolist()):
            returns.append(self.gamma * self.running_returns[actor] + reward)
            self.running_returns[actor] = 0.0 if done else returns[-1]
        self.update(np.array(returns))
        # If G hardly varies, the second term keeps V near 10. Clipping would merge unequal rewards.
        return rollout.reward / max(self.std.item(), abs(self.mean.item()) / 10)


# ---- The networks (§4.2): policy π_θ, value V_φ and predicted variance explained Vex_ψ -----------


class Gaussian(NamedTuple):
    """π(·|s) for continuous actions. `sample` is for NumPy arrays, and the rest for tensors."""

    mean: Tensor  # μ, shape (N, action_size)
    log_std: Tensor  # log σ, shape (action_size,) or (N, action_size)

    def sample(self, rng: np.random.Generator | None) -> Array:
        """a = μ + σ·ε with ε ~ N(0, 1), or μ if `rng` is None."""
        if rng is None:
            return np.asarray(self.mean)
        return np.exp(self.log_std) * rng.standard_normal(self.mean.shape, np.float32) + self.mean

    def log_prob(self, actions: Tensor) -> Tensor:
        """log π(a|s) = −½·Σ ((a − μ)/σ)² − Σ (log σ + ½·log 2π), shape (N,)"""
        z = (actions - self.mean) * (-self.log_std).exp()
        return -0.5 * z.square().sum(-1) - (self.log_std + 0.5 * math.log(2 * math.pi)).sum(-1)

    def entropy(self) -> Tensor:
        """Σ (log σ + ½·log 2πe), averaged over the states"""
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(-1).mean()


class Categorical(NamedTuple):
    """π(·|s) for discrete actions: an independent softmax for each component of the action."""

    logits: Tensor  # shape (N, *action_shape, category_count)

    def sample(self, rng: np.random.Generator | None) -> Array:
        """argmax(logits + Gumbel noise) is a sample from the softmax. Without `rng`, the mode."""
        noise = rng.gumbel(size=self.logits.shape) if rng else 0.0
        return np.add(self.logits, noise).argmax(-1)

    def log_prob(self, actions: Tensor) -> Tensor:
        """log π(a|s) = Σ log softmax(logits)[a], shape (N,)"""
        return self.logits.log_softmax(-1).gather(-1, actions[..., None]).flatten(1).sum(1)

    def entropy(self) -> Tensor:
        """−Σ π·log π, averaged over the states"""
        return -(self.logits.softmax(-1) * self.logits.log_softmax(-1)).flatten(1).sum(1).mean()


def make_linear(input_size: int, output_size: int, gain: float) -> nn.Linear:
    """Orthogonal weights preserve the norm of the activations, up to the factor `gain`."""
    layer = nn.Linear(input_size, output_size)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def make_trunk(observation_size: int, hidden: Sequence[int]) -> list[nn.Module]:
    """The layers from a flat state to `hidden[-1]` features."""
    layers: list[nn.Module] = []
    for input_size, output_size in pairwise([observation_size, *hidden]):
        layers += [make_linear(input_size, output_size, gain=math.sqrt(2)), nn.Tanh()]
    return layers


class Agent(nn.Module):
    """The policy π_θ, the value function V_φ and the Vex predictor Vex_ψ.

    If `discrete`, `action_size` is the number of categories, or an array of one per component.
    """

    def __init__(
        self, observation_size: int, action_size: int | Array, discrete: bool, config: Config
    ) -> None:
        super().__init__()
        self.discrete = discrete
        self.normalizer = ObservationNormalizer(observation_size)

        # The small gain makes the initial policy the same in every state: it prefers no action.
        policy_head = make_linear(config.hidden[-1], int(np.sum(action_size)), gain=0.01)
        # Two outputs, V and Vex. §4.2 gives Vex "a single hidden layer"; we follow §5, where its
        # head is the same as V's. With a bias of 0, an all-zero state could never pass line 8.
        critic_head = make_linear(config.hidden[-1], 2, gain=1.0)
        nn.init.constant_(critic_head.bias[1], 1e-3)

        if config.shared:  # §4.2: both heads read the same features, which are computed once
            self.trunk = nn.Sequential(*make_trunk(observation_size, config.hidden))
            self.actor, self.critic = nn.Sequential(policy_head), nn.Sequential(critic_head)
        else:
            self.trunk = nn.Sequential()  # the identity
            self.actor = nn.Sequential(*make_trunk(observation_size, config.hidden), policy_head)
            self.critic = nn.Sequential(*make_trunk(observation_size, config.hidden), critic_head)

        if not discrete:  # log σ is learned, and is the same in every state
            self.log_std = nn.Parameter(torch.full((int(action_size),), math.log(config.sigma)))
        elif np.ndim(action_size):  # MultiDiscrete or MultiBinary
            self.actor.append(SplitLogits(np.asarray(action_size)))

    def forward(self, states: Tensor) -> tuple[Gaussian | Categorical, Tensor, Tensor]:
        """Normalized states (N, observation_size) → π(·|s), V(s) (N,), Vex(s) (N,)"""
        features = self.trunk(states)
        outputs = self.actor(features)
        values, vexes = self.critic(features).T
        if self.discrete:
            return Categorical(outputs), values, vexes
        return Gaussian(outputs, self.log_std), values, vexes


# ---- The equations -------------------------------------------------------------------------------


def clipped_surrogate(ratios: Tensor, advantages: Tensor, delta: float) -> Tensor:
    """Eq. 3:  Clip(A, α, δ) = min(α·A, (1 + δ)·A) if A ≥ 0,  min(α·A, (1 − δ)·A) if A < 0

    α = π_θ(a|s) / π_θk(a|s), and both upper bounds equal A + δ·|A|. The gradient is 0 once α has
    moved by δ in the direction that A favors. A move in the other direction is never clipped.
    """
    return (ratios * advantages).clamp(max=advantages.add(advantages.abs(), alpha=delta))


def variance_explained(returns: Array, values: Array) -> float:
    """Eq. 5:  Vex = 1 − Σ (R_t − V(s_t))² / Σ (R_t − ⟨R⟩)²

    1: V predicts the returns.  0: no better than their mean.  Below 0: worse.
    This is not the "explained variance" that PPO libraries log, which ignores a constant offset.
    """
    if np.allclose(returns, returns[0], rtol=1e-6, atol=1e-12):
        return 1.0  # Eq. 5 would divide by 0. There is no variance, so none is left unexplained.
    return float(1 - np.sum((returns - values) ** 2) / np.sum((returns - np.mean(returns)) ** 2))


def gae(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    gamma: float,
    lam: float,
) -> Array:
    """Advantages (Schulman et al. 2016):  A_t = Σ_k (γ·λ)^k · δ_{t+k},  up to the episode's end

    δ_t = r_t + γ·V(s_{t+1}) − V(s_t) is the one-step TD error (unrelated to Eq. 3's δ).
    Bootstrap from `next_values` if `truncated` by a time limit; use 0 if `terminated`.
    """
    td_errors = rewards + gamma * np.where(terminated, 0.0, next_values) - values
    decays = np.where(terminated | truncated, 0.0, gamma * lam)
    advantages, next_advantage = np.empty(len(rewards)), 0.0
    for t in reversed(range(len(rewards))):
        advantages[t] = next_advantage = td_errors[t] + decays[t] * next_advantage
    return advantages


def objective(
    log_probs: Tensor, values: Tensor, vexes: Tensor, batch: "Batch", config: Config
) -> Tensor:
    """Eqs. 6–8, to be maximized:  L_PPO − c1·(V(s_t) − R_t)² − c2·(Vex(s_t) − Vex_B)²

    The gradient flows through the first three arguments only. All of `batch` is constant.
    """
    ratios = (log_probs - batch.log_probs).exp()
    surrogate = clipped_surrogate(ratios, batch.advantages, config.clip).mean()  # Eq. 6
    value_loss = mse_loss(values, batch.returns)  # Eq. 7
    vex_loss = mse_loss(vexes, batch.vex)  # Eq. 8
    return surrogate - (config.c1 * value_loss + config.c2 * vex_loss)


def clip_gradient_norm(gradient: Tensor, max_norm: float) -> None:
    """g ← g · min(1, max_norm / ‖g‖), which bounds the effect of an outlier minibatch."""
    norm = torch.linalg.vector_norm(gradient).item()
    if norm > max_norm:
        gradient.mul_(max_norm / norm)


# ---- The filter (§4.3) ---------------------------------------------------------------------------


class RunningMedian:
    """The exact median of a growing list, whose lower and upper halves are kept in two heaps."""

    def __init__(self) -> None:
        self.lower: list[float] = []  # negated, because heapq is a min-heap
        self.upper: list[float] = []  # as long as `lower`, or longer by one

    def add(self, x: float) -> None:
        heappush(self.lower, -heappushpop(self.upper, x))
        if len(self.lower) > len(self.upper):
            heappush(self.upper, -heappop(self.lower))

    def value(self) -> float:
        if len(self.upper) > len(self.lower):
            return self.upper[0]
        return (self.upper[0] - self.lower[0]) / 2


def informative(vex: float, median: float, rho: float) -> bool:
    """The test of line 8:  |Vex(s_t)| / (|median of Vex(s_0) … Vex(s_{t−1})| + ε0)  ≥  ρ

    It rejects predictions near 0. A very negative one passes: there V has much to learn (§4.1).
    """
    return abs(vex) / (abs(median) + 1e-8) >= rho


class Filter:
    """Line 8 for one iteration. The first transition has no median yet, and is accepted."""

    def __init__(self, config: Config, median: RunningMedian | None = None) -> None:
        self.median = RunningMedian() if median is None else median  # §6.3 tries other statistics
        self.rho, self.visited_count, self.accepted_count = config.rho, 0, 0

    def accepts(self, vex: float) -> bool:
        accepted = self.visited_count == 0 or informative(vex, self.median.value(), self.rho)
        self.median.add(vex)  # rejected predictions count too: the median is over s_0 … s_{t−1}
        self.visited_count += 1
        self.accepted_count += accepted
        if self.visited_count > 2000 + 20 * self.accepted_count:  # or line 5 might never end
            counts = f"{self.accepted_count} of {self.visited_count} transitions"
            raise Error(f"the filter accepted {counts} at rho={self.rho:g}; decrease --rho")
        return accepted


# ---- From a rollout to the batch B ---------------------------------------------------------------


class Step(NamedTuple):
    """One transition. A rollout is a Step of arrays, with a row for every visited transition."""

    state: Any  # not normalized
    action: Any  # as sampled: after clipping to the action space, its probability would be wrong
    reward: Any
    value: Any
    next_state: Any
    vex: Any
    terminated: Any
    truncated: Any
    actor: Any  # index of the environment


class Batch(NamedTuple):
    """The input of lines 12–14, with a row for every accepted transition."""

    states: Tensor  # normalized
    actions: Tensor
    log_probs: Tensor  # log π_θk(a_t|s_t)
    values: Tensor  # V_φk(s_t)
    advantages: Tensor  # A_t, standardized
    returns: Tensor  # R_t
    vex: Tensor  # Vex_B


@torch.no_grad()
def make_batch(agent: Agent, rollout: Step, accepted: Array, config: Config) -> Batch:
    """Compute the returns over every visited transition, and only then select the accepted rows.

    A rejected transition still happened: R_t sums all rewards (§4.1).
    """
    next_values = agent(normalize_states(agent, rollout.next_state))[1].numpy()
    # An actor's last row is followed by another actor's episode, so GAE must stop there too.
    truncated = rollout.truncated | (rollout.actor != np.roll(rollout.actor, -1))
    trajectory = rollout.reward, rollout.value, next_values, rollout.terminated, truncated
    advantages = gae(*trajectory, config.gamma, config.lam)[accepted]

    # A = R − V, so R = A + V. This is the λ-return.
    values = rollout.value[accepted]
    returns = advantages + values

    # Vex_B is one number, the target for every state. So the Vex head tends to a constant, and the
    # ratio in line 8 to 1: `vex_pred_std` and `rejected` decrease together in progress.csv.
    # Eq. 5 has no lower bound. Far below −1000, its loss would use up the clipped gradient norm.
    vex = np.full(len(accepted), max(variance_explained(returns, values), -1000.0))

    # With standardized advantages, the policy gradient does not depend on the scale of the rewards.
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)

    states = normalize_states(agent, rollout.state[accepted])
    actions = torch.from_numpy(rollout.action[accepted])
    log_probs = agent(states)[0].log_prob(actions)
    targets = (torch.from_numpy(x).float() for x in (values, advantages, returns, vex))
    return Batch(states, actions, log_probs, *targets)


def sample_minibatches(batch: Batch, config: Config, rng: np.random.Generator) -> Iterator[Batch]:
    """One shuffled epoch. A short last minibatch is padded with the epoch's first rows."""
    row_count, size = len(batch.states), min(config.minibatch_size, config.batch_size)
    order = np.resize(rng.permutation(row_count), (math.ceil(row_count / size), size))
    # Indexing many minibatches at once is faster, and the chunks bound the size of the copy.
    for indices in split_into_chunks(order, size * batch.states[0].numel()):
        yield from map(Batch, *(column[torch.from_numpy(indices)] for column in batch))


# ---- Algorithm 1 ---------------------------------------------------------------------------------

make_adam = partial(torch.optim.Adam, eps=1e-5, fused=True)


class Sauna:
    """SAUNA coupled with PPO. To run a variant, replace a component by keyword."""

    def __init__(
        self,
        config: Config,
        envs: list["Environment"],
        *,
        make_agent: Callable[..., Agent] = Agent,
        make_filter: Callable[[Config], Filter] = Filter,
        make_batch: Callable[[Agent, Step, Array, Config], Batch] = make_batch,
        objective: Callable[[Tensor, Tensor, Tensor, Batch, Config], Tensor] = objective,
        make_optimizer: Callable[..., torch.optim.Optimizer] = make_adam,
    ) -> None:
        self.config, self.envs, self.env_steps = config, envs, 0
        self.make_filter, self.make_batch, self.objective = make_filter, make_batch, objective
        self.rng = np.random.default_rng(config.seed)

        # Line 1: initialize the parameters of the policy, θ_0, the value, φ_0, and Vex, ψ_0
        with seed_initialization(config.seed):
            self.agent = make_agent(*envs[0].agent_arguments, config)
            self.reward_normalizer = RewardNormalizer(config)
        # The same parameters as one vector, so that each operation on all of them is a single call.
        self.parameters, self.gradient = flatten_parameters(self.agent)
        self.optimizer = make_optimizer([self.parameters], lr=config.lr)

    def run(self) -> Iterator[tuple[Step, Batch]]:
        """The outer loop. Yields each iteration's rollout and batch, after learning from them."""
        config, agent = self.config, self.agent
        for env in self.envs:
            env.reset(seed=int(self.rng.integers(2**31)))

        # Line 2: for k = 0, 1, 2, … do
        while self.env_steps < config.steps:
            remaining = 1 - self.env_steps / config.steps if config.lr_decay else 1
            self.optimizer.param_groups[0]["lr"] = config.lr * remaining

            # Lines 3–11. By default there is one actor. Several divide T, and share the filter.
            predict = make_predictor(agent, self.envs[0].state)  # normalizer and agent, in NumPy
            vex_filter = self.make_filter(config)
            rollout, accepted = concatenate_rollouts(
                self.collect_rollout(actor, T, predict, vex_filter)
                for actor, T in enumerate(divide_batch_size(config))
            )
            scaled_rollout = rollout._replace(reward=self.reward_normalizer(rollout))
            batch = self.make_batch(agent, scaled_rollout, accepted, config)

            # Lines 12–14. Every epoch uses the same batch, unless `recompute` (not in the paper).
            epochs = recompute_advantages(self, batch, scaled_rollout, accepted)
            self.update_parameters(epochs if config.recompute else [batch] * config.epochs)

            # The statistics change only now, so that π_θk was one policy for the whole iteration.
            agent.normalizer.update(rollout.state)
            yield rollout, batch
            del rollout, scaled_rollout, batch, epochs  # free their memory for the next iteration

    def collect_rollout(
        self, actor: int, T: int, predict: Callable, vex_filter: Filter
    ) -> tuple[list[Step], list[int]]:
        """Act in one environment until T transitions are accepted. `predict(s)` is `agent(s)`."""
        # Line 3: s_0 ← initial state. We continue from the previous iteration's last state, since
        # with a reset here no episode longer than T could ever finish.
        env = self.envs[actor]
        state = env.state

        # Line 4: batch B ← ∅. B holds the accepted indices into `visited`, which holds every step.
        B: list[int] = []
        visited: list[Step] = []

        # Line 5: while size(B) < T do. The paper prints ≤, but its text says T samples.
        while len(B) < T and self.env_steps < self.config.steps:
            # Line 6: a_t ~ π_θk(s_t)
            policy, value, vex = predict(state)
            action = policy.sample(self.rng)

            # Line 7: execute a_t, and observe r_{t+1} and s_{t+1}. It counts even if rejected.
            next_state, reward, terminated, truncated = env.step(action)
            self.env_steps += 1
            step = Step(state, action, reward, value, next_state, vex, terminated, truncated, actor)
            visited.append(step)

            # Line 8: if |Vex_ψk(s_t)| / (|median of Vex_ψk(s_0:t−1)| + ε0) ≥ ρ then
            if vex_filter.accepts(vex):
                # Line 9: add (s_t, a_t, r_t, V_φk(s_t), s_{t+1}, Vex_ψk(s_t)) to B
                B.append(len(visited) - 1)

            # Line 10: if s_{t+1} is a final state then
            if terminated or truncated:
                # Line 11: s_{t+1} ← initial state
                next_state = env.reset()
            state = next_state
        return visited, B

    @torch.enable_grad()
    def update_parameters(self, epochs: Iterable[Batch]) -> None:
        """A few epochs of minibatch gradient descent approximate the argmax and both argmins."""
        # Line 12: θ_{k+1} ← argmax Σ L_PPO(s_t, a_t, θ_k, θ)
        # Line 13: φ_{k+1} ← argmin Σ (V_φ(s_t) − R_t)²
        # Line 14: ψ_{k+1} ← argmin Σ (Vex_ψ(s_t) − Vex_B)²
        for batch in epochs:
            for minibatch in sample_minibatches(batch, self.config, self.rng):
                loss = self.compute_loss(minibatch)
                self.gradient.zero_()  # in place of zero_grad(), which would discard the vector
                loss.backward()
                clip_gradient_norm(self.gradient, self.config.max_grad_norm)
                self.optimizer.step()

    def compute_loss(self, minibatch: Batch) -> Tensor:
        """Eqs. 6–8 sum lines 12–14 into one objective. Optimizers minimize, so it is negated."""
        policy, values, vexes = self.agent(minibatch.states)
        log_probs = policy.log_prob(minibatch.actions)
        loss = -self.objective(log_probs, values, vexes, minibatch, self.config)
        if self.config.entropy:
            loss = loss - self.config.entropy * policy.entropy()
        return loss


# ==================================================================================================
# PART 2. RUNNING IT
# ==================================================================================================

import argparse
import csv
import io
import json
import os
import random
import re
import shlex
import sys
import time
import warnings
from collections import deque
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from importlib.machinery import PathFinder
from types import SimpleNamespace
from unittest.mock import patch
from zipfile import ZipFile

import filelock
from gymnasium import spaces
from imageio.v3 import imwrite
from torch.utils._pytree import tree_leaves, tree_map_only
from tqdm import tqdm

# Importing mujoco runs `python -c`, which by default imports modules from the current directory.
with patch.dict(os.environ, PYTHONSAFEPATH="1"):
    import mujoco

# ---- Input validation ----------------------------------------------------------------------------


class Error(Exception):
    """A problem that the user can correct. The command line prints it as one line."""


@contextmanager
def wrap_errors(context: str, kind: type[Exception] = Exception) -> Iterator[None]:
    """Convert an exception of type `kind` to an Error that starts with `context`."""
    try:
        yield
    except kind as error:
        first_line = str(error).strip().partition("\n")[0]
        raise Error(f"{context}: {first_line or repr(error)}") from error


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_number(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    """`value` as an int or a float in [low, high]. 1e6 and "1_000_000" are integers."""
    with suppress(TypeError, ValueError, OverflowError):
        number = float(value)
        if math.isfinite(number) and low <= number <= high and kind(number) == number:
            return kind(number)
    expected = f"{'an integer' if kind is int else 'a number'} in [{low:.13g}, {high:.13g}]"
    raise Error(f"{format_flag(name)} must be {expected}, not {value!r}")


def validate_config(config: Config) -> None:
    """Convert each field to its declared type, or raise an Error that names its flag."""
    for setting in fields(config):
        name, kind, value = setting.name, setting.type, getattr(config, setting.name)
        limits = setting.metadata.get("range", (-math.inf, math.inf))
        if kind in (int, float) or (kind in (int | None, float | None) and value is not None):
            value = parse_number(name, value, int if kind in (int, int | None) else float, *limits)
        elif kind is bool and not isinstance(value, bool):
            raise Error(f"{format_flag(name)} must be true or false, not {value!r}")
        elif kind == Sequence[int]:
            if not isinstance(value, list | tuple) or not 1 <= len(value) <= 8:
                raise Error(f"{format_flag(name)} must list 1 to 8 integers, not {value!r}")
            value = tuple(parse_number(name, item, int, *limits) for item in value)
        elif name == "env_kwargs":
            with wrap_errors("--env-kwargs must be a JSON object, such as '{\"g\": 9.8}'"):
                value = {**json.loads(value if isinstance(value, str) else json.dumps(value or {}))}
        object.__setattr__(config, name, value)  # the way to assign to a frozen dataclass
    is_id = isinstance(config.env, str) and re.fullmatch(r"(\w[^:]*:)?[^:]+", config.env)
    if not (is_id or callable(config.env)):
        raise Error(f"--env must be Id-v0, module:Id-v0 or a function, not {config.env!r}")
    if config.actors > config.batch_size:
        raise Error(f"--actors {config.actors} exceeds --batch-size {config.batch_size}")


def check_memory(config: Config, env: "Environment") -> None:
    """Request the estimated peak memory, untouched, so that a size that cannot fit fails now."""
    _, action_size, _ = env.agent_arguments
    widths = [env.state.size, *config.hidden, np.size(action_size) * int(np.max(action_size))]
    row_bytes = 1000 + 4 * env.state.nbytes + 4 * (1 + 2 * config.recompute) * env.state.size
    batch_bytes = min(config.batch_size, config.steps) * (row_bytes + 12 * max(widths[1:]))
    batch_bytes += min(config.batch_size, config.minibatch_size) * 16 * sum(widths)
    network_bytes = 96 * sum(a * b for a, b in pairwise(widths))  # with Adam and the checkpoint
    total = batch_bytes + network_bytes
    flag = "batch-size" if batch_bytes > network_bytes else "hidden"
    with wrap_errors(f"this run needs {total / 1e9:.1f} GB; decrease --{flag}", MemoryError):
        np.empty(total, np.uint8)


# ---- Extensions: actions with several components, several actors, `recompute` --------------------


class SplitLogits(nn.Module):
    """Flat logits → a row per component of the action, padded with logits of probability 0."""

    def __init__(self, category_counts: Array) -> None:
        super().__init__()
        valid = torch.tensor(np.arange(category_counts.max()) < category_counts[..., None])
        self.indices = nn.Buffer(valid.flatten().cumsum(0).view_as(valid) - 1)
        self.padding = nn.Buffer(-1e9 * ~valid)

    def forward(self, logits: Tensor) -> Tensor:
        return logits[..., self.indices] + self.padding


def divide_batch_size(config: Config) -> list[int]:
    return np.diff(np.arange(config.actors + 1) * config.batch_size // config.actors).tolist()


def concatenate_rollouts(results: Iterable[tuple[list[Step], list[int]]]) -> tuple[Step, Array]:
    """Each actor's transitions and accepted indices → one rollout, and the indices into it."""
    steps: list[Step] = []
    accepted: list[int] = []
    for visited, indices in results:
        accepted += [len(steps) + index for index in indices]
        steps += visited
    return Step(*map(np.array, zip(*steps))), np.array(accepted)


@torch.no_grad()
def recompute_advantages(
    sauna: Sauna, batch: Batch, rollout: Step, accepted: Array
) -> Iterator[Batch]:
    """Each epoch's batch, with A_t and R_t from the current V (Andrychowicz et al. 2021)."""
    agent, config = sauna.agent, sauna.config
    yield batch
    for _ in range(config.epochs - 1):
        values = agent(normalize_states(agent, rollout.state))[1].numpy()
        new = sauna.make_batch(agent, rollout._replace(value=values), accepted, config)
        yield batch._replace(advantages=new.advantages, returns=new.returns)


# ---- Speed helpers. They are derived from the module, so an edit to Agent needs none here. -------

Prediction = tuple[Gaussian | Categorical, float, float]


def flatten_parameters(module: nn.Module) -> tuple[Tensor, Tensor]:
    """Make the trainable parameters views of one vector, and their gradients views of another."""
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    vector = nn.utils.parameters_to_vector(parameters).detach()
    vector.grad, sizes = torch.zeros_like(vector), [p.numel() for p in parameters]
    for p, data, grad in zip(parameters, vector.split(sizes), vector.grad.split(sizes)):
        p.data, p.grad = data.view_as(p), grad.view_as(p)
    return vector, vector.grad


def convert_to_numpy(module: nn.Module) -> Callable[[Array], Any]:
    """`module` as a function of one NumPy input. At batch size 1, torch's dispatch dominates."""
    tensors = chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
    arrays = {name: tensor.detach().numpy() for name, tensor in tensors}  # shared memory
    # NumPy would multiply a larger matrix on several threads, which is slow on a busy machine.
    if type(module) is nn.Linear and module.bias is not None and module.weight.numel() < 400_000:
        weight, bias = arrays["weight"], arrays["bias"]
        return lambda x: weight.dot(x) + bias
    if type(module) is nn.Tanh:
        return np.tanh
    if type(module) is nn.Sequential:
        return partial(apply_layers, [convert_to_numpy(layer) for layer in module])
    if isinstance(module, Agent | ObservationNormalizer | SplitLogits):  # its own `forward`
        children = {name: convert_to_numpy(child) for name, child in module.named_children()}
        attributes: Any = SimpleNamespace(**vars(module), **children, **arrays)
        return partial(type(module).forward, attributes)
    return partial(call_in_torch, module)  # any other layer


def apply_layers(layers: list[Callable[[Value], Value]], x: Value) -> Value:
    for layer in layers:
        x = layer(x)
    return x


def call_in_torch(module: nn.Module, x: Array) -> Any:
    outputs = module(torch.from_numpy(x[None]))
    return tree_map_only(Tensor, lambda output: output.detach().squeeze(0).numpy(), outputs)


def make_predictor(agent: Agent, example_state: Array) -> Callable[[Array], Prediction]:
    """One raw state → π(·|s), V(s), Vex(s). It runs in NumPy if that gives torch's result."""

    def predict(normalize: Callable, forward: Callable, state: Array) -> Prediction:
        policy, value, vex = forward(normalize(np.asarray(state, float)).astype(np.float32))
        return policy, float(value), float(vex)

    normalize_in_torch = partial(call_in_torch, agent.normalizer)
    in_torch = partial(predict, normalize_in_torch, partial(call_in_torch, agent))
    with suppress(Exception):  # an edited `forward` may use an operation that NumPy lacks
        in_numpy = partial(predict, convert_to_numpy(agent.normalizer), convert_to_numpy(agent))
        outputs = zip(tree_leaves(in_numpy(example_state)), tree_leaves(in_torch(example_state)))
        if all(np.allclose(actual, expected, 1e-4, 1e-5) for actual, expected in outputs):
            return in_numpy
    return in_torch


def split_into_chunks(rows: Array, row_size: int = 0) -> list[Array]:
    """Views of about a million elements each, which bound the size of temporary copies."""
    return np.array_split(rows, min(len(rows), 1 + len(rows) * (row_size or rows[0].size) // 2**20))


def normalize_states(agent: Agent, states: Array) -> Tensor:
    """Apply `agent.normalizer` in float64, and return the float32 input of the networks."""
    result = np.empty(states.shape, np.float32)
    for source, target in zip(split_into_chunks(states), split_into_chunks(result)):
        target[:] = agent.normalizer(torch.from_numpy(source).double()).numpy()
    return torch.from_numpy(result)


def inline_layers(agent: Agent) -> None:
    """Call each Sequential's plain layers as functions: `nn.Module.__call__` is 8% of an update."""

    def get_function(layer: nn.Module) -> Callable:
        if any(value for name, value in vars(layer).items() if name.endswith("hooks")):
            return layer
        if type(layer) is nn.Linear:
            return partial(nn.functional.linear, weight=layer.weight, bias=layer.bias)
        return torch.tanh if type(layer) is nn.Tanh else layer

    for module in agent.modules():
        if type(module) is nn.Sequential:
            vars(module)["forward"] = partial(apply_layers, list(map(get_function, module)))


def step_adam(optimizer: torch.optim.Adam, parameters: Tensor) -> None:
    """`optimizer.step()`, without the Python wrappers that cost more than the kernel itself."""
    state, group = optimizer.state[parameters], optimizer.param_groups[0]
    if not state or group["amsgrad"] or group["decoupled_weight_decay"]:
        return torch.optim.Adam.step(optimizer)
    options = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    options["beta1"], options["beta2"] = group["betas"]
    tensors = parameters, parameters.grad, state["exp_avg"], state["exp_avg_sq"]
    arguments: Any = *([x] for x in tensors), [], [state["step"].add_(1)]
    torch._fused_adam_(*arguments, **options)


def compile_loss(sauna: Sauna) -> Callable[[Batch], SimpleNamespace]:
    """`sauna.compute_loss`, with its forward and backward passes compiled into one C++ function."""
    wrapper = nn.ModuleDict({"agent": sauna.agent})
    wrapper.forward = sauna.compute_loss
    parameters = {name: p.detach() for name, p in wrapper.named_parameters() if p.requires_grad}
    differentiate = torch.func.grad(partial(torch.func.functional_call, wrapper))

    def compute_gradient(minibatch: Batch) -> Tensor:
        return torch.cat([g.flatten() for g in differentiate(parameters, (minibatch,)).values()])

    # torch limits the recompilations of one code object, so each run gets its own copy.
    compute_gradient.__code__ = compute_gradient.__code__.replace()
    options: Record = {"cpp_wrapper": True, "cpp.use_decompose_tanh": True}
    # Layers and shapes are constant, so each call checks only the Python values that it reads.
    plain = int | float | str | list | tuple | None
    options["guard_filter_fn"] = lambda guards: [isinstance(x.value, plain) for x in guards]
    compiler = partial(torch.compile, fullgraph=True, dynamic=False, options=options)
    with wrap_errors("--compile needs a C++ compiler"):  # fail before any file is written
        compiler(lambda x: x + 1)(torch.ones(1, device="cpu"))
    compiled = compiler(compute_gradient)
    # The result is not a tensor, so that a term added outside `compute_loss` raises a TypeError.
    return lambda batch: SimpleNamespace(backward=lambda: sauna.gradient.add_(compiled(batch)))


# ---- Process-wide state --------------------------------------------------------------------------


@contextmanager
def override_global(get: Callable[[], Value], put: Callable, value: Value) -> Iterator[None]:
    previous = get()
    put(value)
    try:
        yield
    finally:
        put(previous)


@contextmanager
def seed_initialization(seed: int) -> Iterator[None]:
    """Layers created here are float32, on the CPU, and seeded. The caller's state is restored."""
    float32 = override_global(torch.get_default_dtype, torch.set_default_dtype, torch.float32)
    with float32, torch.device("cpu"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def isolate_process(run_directory: str | Path | None = None) -> Iterator[None]:
    """Apply the process-wide settings that training needs, and restore the caller's afterwards.

    The files in `run_directory` are hidden from `import`, in this process and in any Python that it
    starts: a received run is data, never code.
    """
    root, find_spec = Path(run_directory or os.devnull).resolve(), PathFinder.find_spec

    def is_hidden(path: str) -> bool:  # a virtual environment inside `root` stays visible
        resolved, prefix = Path(path).resolve(), Path(sys.prefix).resolve()
        in_venv = root in prefix.parents and resolved.is_relative_to(prefix)
        return resolved.is_relative_to(root) and not in_venv

    def find_visible_spec(name: str, path: list[str] | None = None, *_: object) -> object:
        entries = sys.path if path is None else path
        spec = find_spec(name, [entry for entry in entries if not is_hidden(entry)])
        return None if spec and spec.origin and is_hidden(spec.origin) else spec

    def forward_warning(text: str) -> None:  # replaces MuJoCo's log file
        if "settotalmass" not in text:  # a deprecation in HalfCheetah's model file
            warnings.warn(text)

    serialization = torch.serialization
    with (
        patch.object(PathFinder, "find_spec", find_visible_spec)
        if run_directory
        else nullcontext(),
        patch.dict(os.environ, PYTHONSAFEPATH="1") if is_hidden(".") else nullcontext(),
        override_global(mujoco.get_mju_user_warning, mujoco.set_mju_user_warning, forward_warning),
        override_global(torch.get_num_threads, torch.set_num_threads, 1),  # fastest for small MLPs
        override_global(serialization.get_crc32_options, serialization.set_crc32_options, True),
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext(),
        torch.autocast("cpu", enabled=False),
        np.errstate(under="ignore"),
    ):
        yield


# ---- Environments --------------------------------------------------------------------------------


def make_env(config: Config, **kwargs: Any) -> gym.Env:
    """gymnasium.make, with an Error for a wrong id or argument. A bug keeps its traceback."""
    kwargs = {**(config.env_kwargs or {}), **kwargs}
    if callable(config.env):
        return config.env(**kwargs)
    if config.env == FUNCTION_PLACEHOLDER:
        raise Error("this run's environment is a Python function: pass it as `env`, in Python")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is out of date")
            return gym.make(config.env, **{"disable_env_checker": True, **kwargs})
    except Exception as error:
        bad_kwargs = "keyword argument" in str(error) or (kwargs and ":" not in config.env)
        if not (bad_kwargs or isinstance(error, gym.error.Error | ImportError)):
            raise
        arguments = f" with --env-kwargs {kwargs}" if kwargs else ""
        hint = " (MuJoCo's -v2 tasks are now -v4 or -v5)" if config.env.endswith("-v2") else ""
        with wrap_errors(f"cannot make --env {config.env}{arguments}{hint}"):
            raise


def flatten_observation(space: gym.Space, observation: Any) -> Array:
    """Copy `observation` to a flat array. Raise ValueError if it does not match `space`."""
    if space.shape is not None:  # Box, Discrete, MultiDiscrete or MultiBinary
        array = np.asarray(observation)
        if array.shape != space.shape:
            raise ValueError(f"expected shape {space.shape}, got {array.shape}")
        observation = array.astype(space.dtype)
        valid = np.isfinite(observation) if observation.dtype.kind == "f" else observation == array
        if np.count_nonzero(valid) < array.size:
            raise ValueError(f"expected finite {space.dtype} values, got {array[~valid][0]}")
        if isinstance(space, spaces.Box):  # its bounds are not checked: nothing depends on them
            return observation.ravel()
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        keys: list = list(space.spaces if isinstance(space, spaces.Dict) else range(len(space)))
        if len(observation) != len(keys):
            raise ValueError(f"expected the entries {keys}, got {len(observation)} entries")
        return np.concatenate([flatten_observation(space[key], observation[key]) for key in keys])
    if observation not in space:
        raise ValueError(f"expected a value in {space}, got {observation}")
    return np.asarray(spaces.flatten(space, observation))


class Environment:
    """A Gymnasium environment as Algorithm 1 uses it: flat states, and actions around [−1, 1]."""

    def __init__(self, config: Config, **kwargs: object) -> None:
        self.env = env = make_env(config, **kwargs)
        self.close, self.step_count = env.close, 0
        self.observation_space, self.action_space = env.observation_space, env.action_space
        with wrap_errors(f"observations must have a fixed size, unlike {self.observation_space}"):
            dtype = spaces.flatten_space(self.observation_space).dtype
            self.state = np.zeros(spaces.flatdim(self.observation_space), dtype)
        space = self.action_space
        action_size: int | Array
        if isinstance(space, spaces.Box):
            # [−1, 1] is mapped onto the bounds. If one is infinite, the interval keeps its width.
            # A bound counts as infinite beyond 1e8 and 1e6 times the other: dm_control uses ±1e10.
            self.low, self.high = low, high = np.array([space.low, space.high], float)
            no_low, no_high = low / 1e6 <= high.clip(max=-100), high / 1e6 >= low.clip(min=100)
            start = np.where(no_low, np.where(no_high, -1, high - 2), low)
            self.radius = np.where(no_high, 2, high - start) / 2
            self.center, action_size = start + self.radius, spaces.flatdim(space)
        elif isinstance(space, spaces.Discrete):
            action_size = int(space.n)
        elif isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
            action_size = getattr(space, "nvec", np.full(space.shape, 2)).astype(np.int64)
        else:
            raise Error(f"actions must be Box, Discrete, MultiDiscrete or MultiBinary, not {space}")
        self.agent_arguments = self.state.size, action_size, not isinstance(space, spaces.Box)

    def convert_action(self, action: Array) -> Array | int:
        """The policy's sample → an element of the action space."""
        space = self.action_space
        if isinstance(space, spaces.Box):
            action = self.center + self.radius * action.reshape(space.shape)
            action = np.minimum(np.maximum(action, self.low), self.high)
            return np.asarray(action if space.dtype.kind == "f" else action.round(), space.dtype)
        if isinstance(space, spaces.Discrete):
            return int(action + space.start)
        return np.asarray(action + getattr(space, "start", 0), space.dtype)

    def convert_observation(self, observation: object) -> Array:
        try:
            return flatten_observation(self.observation_space, observation)
        except (TypeError, ValueError, LookupError, OverflowError) as error:
            location = f" at step {self.step_count}" if self.step_count else ""
            raise Error(f"invalid observation{location}: {error}") from error

    def reset(self, seed: int | None = None) -> Array:
        if seed is not None:  # some environments draw their states with `space.sample()`
            self.observation_space.seed(seed + 1)
            self.action_space.seed(seed + 2)
        match self.env.reset(seed=seed):
            case observation, dict() | None:
                self.state = self.convert_observation(observation)
                return self.state
        raise Error("env.reset must return (observation, info); the old Gym API omits info")

    def step(self, action: Array) -> tuple[Array, float, bool, bool]:
        result = self.env.step(self.convert_action(action))
        self.step_count += 1
        if len(result) != 5:
            raise Error(f"env.step must return 5 values, not {len(result)} as in the old Gym API")
        observation, reward, terminated, truncated, _ = result
        try:
            reward = float(reward if isinstance(reward, float) else np.asarray(reward).item())
        except (TypeError, ValueError):
            reward = math.nan
        if not math.isfinite(reward):
            raise Error(f"reward {result[1]} at step {self.step_count} is not one finite number")
        self.state = self.convert_observation(observation)
        return self.state, reward, bool(terminated), bool(truncated)


# ---- The run directory (docs/run-directory.md gives the format) ----------------------------------

FORMAT = 2
LOG_FILES = "progress.csv", "episodes.csv"
FUNCTION_PLACEHOLDER = "<a Python function>"  # in config.json, for an environment without an id
Record = dict[str, Any]  # a CSV row, or the contents of config.json or checkpoint.pt


def serialize_config(config: Config) -> Record:
    settings = {name: value for name, value in vars(config).items() if name != "out"}
    return settings | {"env": FUNCTION_PLACEHOLDER if callable(config.env) else config.env}


def read_config(directory: str | Path) -> tuple[Config, Record]:
    """The settings in config.json, and its other keys: "pieces" and "versions"."""
    path = Path(directory, "config.json")
    with wrap_errors(f"cannot read a run from {path}"):
        settings = json.loads(path.read_bytes())
        if settings.pop("format", None) not in (1, FORMAT):
            raise ValueError(f"it is not in format 1 or {FORMAT}")
        metadata = {"pieces": sorted(settings.pop("pieces")), "versions": settings.pop("versions")}
        return Config(**settings, out=directory), metadata


def check_unchanged(saved: Record, current: Record, source: str = "the checkpoint") -> None:
    for name in saved | current:
        if name not in ("steps", "compile") and saved.get(name) != current.get(name):
            raise Error(f"{name} is {current.get(name)}, but {source} has {saved.get(name)}")


@torch.no_grad()
def describe_agent(agent: Agent, env: Environment) -> Record:
    """Layer types and tensor shapes, and the outputs on a fixed input, which reveal other edits."""
    structure = {name: type(layer).__name__ for name, layer in agent.named_modules() if name}
    structure |= {name: str(list(x.shape)) for name, x in agent.state_dict().items()}
    states = np.sin(np.arange(2 * env.state.size, dtype=np.float32)).reshape(2, -1)
    with override_global(lambda: agent.training, agent.train, False):
        outputs = torch.cat([x.flatten() for x in tree_leaves(agent(torch.from_numpy(states)))])
    return {"structure": structure, "outputs": outputs}


def load_checkpoint(directory: Path, config: Config, agent: Agent, env: Environment) -> Record:
    """Verify the checkpoint, load its weights into `agent`, and return all of it."""
    path = directory / "checkpoint.pt"
    try:
        # torch.load ignores the checksums of its zip file, so it gets a copy that zipfile verified.
        with ZipFile(path) as source, ZipFile(buffer := io.BytesIO(), "w") as verified:
            for name in source.namelist():
                verified.writestr(name, source.read(name))
        saved = torch.load(io.BytesIO(buffer.getvalue()), "cpu", weights_only=True, mmap=False)
        if saved["format"] not in (1, FORMAT):
            raise ValueError("unknown format")
    except Exception as error:  # torch's own message would advise unpickling the file unsafely
        raise Error(f"{path} is missing, corrupt, or not a checkpoint") from error
    with wrap_errors(f"cannot load {path}"):
        structure = describe_agent(agent, env)["structure"]
        if saved["format"] == 1:
            saved = migrate_checkpoint(saved, agent, structure) | {
                "settings": serialize_config(config)
            }
        check_unchanged(serialize_config(Config(**saved["settings"])), serialize_config(config))
        check_unchanged(saved["structure"], structure)
        agent.load_state_dict(saved["weights"])
        outputs = describe_agent(agent, env)["outputs"]
        if not outputs.allclose(saved.get("outputs", outputs), rtol=1e-3, atol=1e-3):
            raise ValueError("the agent's forward pass is not the one that it was saved with")
    return saved


def migrate_checkpoint(saved: Record, agent: Agent, structure: Record) -> Record:
    """Convert format 1: one vector of trunks, heads and log_std, with matrices as (in, out)."""
    heads = [*agent.actor[-1].parameters(), *agent.critic[-1].parameters()]
    ranks = {id(p): rank for rank, p in enumerate([*heads, *agent.parameters(recurse=False)], 1)}
    order = dict(sorted(agent.named_parameters(), key=lambda item: ranks.get(id(item[1]), 0)))

    def split_vector(vector: Tensor) -> Record:
        parts = dict(zip(order, vector.split([p.numel() for p in order.values()])))
        return {
            name: parts[name].view(p.shape[::-1]).T if p.ndim == 2 else parts[name].view(p.shape)
            for name, p in agent.named_parameters()
        }

    def convert_moments(prefix: str, mean: Tensor, variance: Tensor, count: float) -> Record:
        moments = {"mean": mean, "std": (variance + 1e-8).sqrt(), "count": mean.new_tensor(count)}
        return {prefix + name: value for name, value in moments.items()}

    for state in saved["optimizer"]["state"].values():
        for name in [name for name in state if np.shape(state[name]) == saved["weights"].shape]:
            state[name] = torch.cat([x.flatten() for x in split_vector(state[name]).values()])
    weights = convert_moments("normalizer.", *saved["observation_scale"])
    weights |= split_vector(saved["weights"])
    saved["weights"] = {name: weights.get(name, x) for name, x in agent.state_dict().items()}
    if type(agent) is Agent:  # format 1 records no structure, but its only activation was tanh
        activations = [x for x in structure if x[-1].isdigit() and structure[x] != "Linear"]
        structure = structure | dict.fromkeys(activations, "Tanh")
    return saved | {
        "structure": structure,
        "reward_scale": convert_moments("", *saved["reward_scale"]),
    }


def write_durably(path: Path, data: bytes) -> None:
    """Replace `path` atomically. After a crash or a power cut it holds the old or the new data."""
    temporary_path = path.with_name(".sauna.tmp")
    temporary_path.unlink(missing_ok=True)
    with open(temporary_path, "xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
    if os.name == "posix":  # the rename is an entry of the directory, which needs its own fsync
        with ExitStack() as stack:
            stack.callback(os.close, descriptor := os.open(path.parent, os.O_RDONLY))
            os.fsync(descriptor)


def read_lines(path: Path) -> list[str]:
    text = path.read_text("utf-8-sig", errors="replace") if os.path.lexists(path) else ""
    return [line for line in text.split("\n") if line.strip(', \t"')]


@torch.no_grad()
def summarize_iteration(sauna: Sauna, rollout: Step, batch: Batch) -> Record:
    """The diagnostic columns of progress.csv. Add a key here to add a column."""
    policy, _, _ = sauna.agent(batch.states[::4])  # a subsample is enough for a log
    ratios = (policy.log_prob(batch.actions[::4]) - batch.log_probs[::4]).exp()
    return {
        "rejected": 1 - len(batch.states) / len(rollout.state),
        "vex_batch": batch.vex.mean().item(),
        "vex_pred_mean": rollout.vex.mean().item(),
        "vex_pred_std": rollout.vex.std().item(),
        "lr": sauna.optimizer.param_groups[0]["lr"],
        "kl": (ratios - 1 - ratios.log()).mean().item(),
        "clipped": ((ratios - 1).abs() > sauna.config.clip).float().mean().item(),
        "entropy": policy.entropy().item(),
    }


class RunWriter:
    """Writes the logs and the checkpoint. The checkpoint counts the CSV rows that it covers."""

    def __init__(self, directory: Path, sauna: Sauna, overrides: Record) -> None:
        self.directory, self.sauna = directory, sauna
        functions = {key: getattr(value, "func", value) for key, value in overrides.items()}
        self.overrides = {key: getattr(f, "__name__", "?") for key, f in functions.items()}
        self.versions = {lib.__name__: str(lib.__version__) for lib in (np, torch, gym, mujoco)}
        self.row_counts, self.resumed_steps = dict.fromkeys(LOG_FILES, 0), 0
        self.recent_returns: deque[float] = deque(maxlen=100)
        self.episodes = [(0.0, 0)] * len(sauna.envs)  # each actor's return and length so far
        self.next_save_time = 0.0  # 0 until the first checkpoint is saved

    def write_config(self) -> None:
        record = {"format": FORMAT, **serialize_config(self.sauna.config)}
        record |= {"pieces": sorted(self.overrides), "versions": self.versions}
        write_durably(self.directory / "config.json", json.dumps(record, indent=2).encode() + b"\n")

    def restore_state(self) -> None:
        """Load the checkpoint into `sauna`. A run that stopped in its first iteration restarts."""
        sauna, self.versions = self.sauna, read_config(self.directory)[1]["versions"]
        if not os.path.lexists(self.directory / "checkpoint.pt"):
            progress_rows, episode_rows = (read_lines(self.directory / x)[1:] for x in LOG_FILES)
            if len(progress_rows) == 1 or not (progress_rows or episode_rows):
                return
        saved = load_checkpoint(self.directory, sauna.config, sauna.agent, sauna.envs[0])
        check_unchanged(saved.get("overrides", self.overrides), self.overrides)
        sauna.reward_normalizer.load_state_dict(saved["reward_scale"])
        sauna.optimizer.load_state_dict(saved["optimizer"])
        sauna.rng.bit_generator.state, self.row_counts = saved["rng"], saved["rows"]
        sauna.env_steps = self.resumed_steps = saved["env_steps"]
        self.recent_returns.extend(saved["returns"])

    def read_committed_log(self, name: str, columns: list[str]) -> bytes:
        """The header, and the rows that the checkpoint covers. Later rows will be repeated."""
        header, *lines = read_lines(self.directory / name) or [",".join(columns)]
        lines = lines[: self.row_counts[name]]
        with wrap_errors(f"cannot resume {self.directory / name}"):
            if next(csv.reader([header])) != columns:
                raise ValueError(f"its header is {header!r}, expected {','.join(columns)!r}")
            steps = [float(row[columns.index("env_steps")]) for row in csv.reader(lines)]
            ascending = np.all(np.diff([0, *steps, self.resumed_steps + 1]) > 0)
            if len(steps) < self.row_counts[name] or not ascending:
                raise ValueError("rows were removed, added or reordered since the checkpoint")
        return "\n".join([header, *lines, ""]).encode()

    def record_iteration(self, rollout: Step, batch: Batch) -> Record:
        """Log each finished episode and the iteration, and save a checkpoint if one is due."""
        sauna, episodes, dones = self.sauna, [], (rollout.terminated | rollout.truncated).tolist()
        transitions = zip(rollout.actor.tolist(), rollout.reward.tolist(), dones)
        for t, (actor, reward, done) in enumerate(transitions, sauna.env_steps - len(dones) + 1):
            episode_return, length = self.episodes[actor]
            self.episodes[actor] = (0.0, 0) if done else (episode_return + reward, length + 1)
            if done:
                episodes.append((t, episode_return + reward, length + 1))
                self.recent_returns.append(episode_return + reward)
        row: Record = {
            "iteration": self.row_counts["progress.csv"] + 1,
            "env_steps": sauna.env_steps,
        }
        row["return_mean"] = float(np.mean(self.recent_returns or math.nan))
        row |= summarize_iteration(sauna, rollout, batch)

        if not self.next_save_time:  # the first iteration: verify both logs before changing a file
            headers = list(row), ["env_steps", "return", "length"]
            logs = list(map(self.read_committed_log, LOG_FILES, headers))
            self.write_config()
            for name, data in zip(LOG_FILES, logs):
                write_durably(self.directory / name, data)
        tables: list[list] = [[row.values()], episodes]
        for name, rows in zip(LOG_FILES, tables):
            with open(self.directory / name, "a", newline="", encoding="utf-8") as file:
                csv.writer(file, lineterminator="\n").writerows(rows)
            self.row_counts[name] += len(rows)
        if time.monotonic() >= self.next_save_time or sauna.env_steps >= sauna.config.steps:
            self.save_checkpoint()
        return row

    def save_checkpoint(self) -> None:
        """Force the rows to disk, then the checkpoint. The wait after it limits the cost to 3%."""
        sauna, buffer, start = self.sauna, io.BytesIO(), time.monotonic()
        checkpoint = {
            "format": FORMAT,
            "settings": serialize_config(sauna.config),
            "overrides": self.overrides,
            "weights": sauna.agent.state_dict(),
            "reward_scale": sauna.reward_normalizer.state_dict(),
            "optimizer": sauna.optimizer.state_dict(),
            "rng": sauna.rng.bit_generator.state,
            "env_steps": sauna.env_steps,
            "rows": self.row_counts,
            "returns": list(self.recent_returns),
        }
        torch.save(checkpoint | describe_agent(sauna.agent, sauna.envs[0]), buffer)
        for name in LOG_FILES:
            with open(self.directory / name, "ab") as file:
                os.fsync(file.fileno())
        write_durably(self.directory / "checkpoint.pt", buffer.getvalue())
        self.next_save_time = time.monotonic() + 33 * (time.monotonic() - start)


@contextmanager
def open_run(writer: RunWriter, resume: bool) -> Iterator[None]:
    """Lock the directory, and create or restore its run. A failed start removes its own files."""
    directory, lock_path = writer.directory, writer.directory / ".sauna.lock"
    paths = [directory / name for name in ("checkpoint.pt", *LOG_FILES, "config.json")]
    wrap_os_errors = partial(wrap_errors, f"cannot write to {directory}", OSError)
    with ExitStack() as stack:
        with wrap_os_errors(), wrap_errors("another process is writing this run", filelock.Timeout):
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(filelock.FileLock(lock_path, timeout=0, thread_local=False))
        stack.callback(remove_files, [lock_path])
        if not resume and any(map(os.path.lexists, paths)):
            raise Error(f"--out {directory} already holds a run: choose another, or --resume it")
        try:
            with wrap_os_errors():
                if resume:
                    writer.restore_state()
                else:
                    writer.write_config()
                    (directory / "progress.csv").touch()
            yield
        except GeneratorExit:  # the caller stopped iterating, so the state is between iterations
            if not sys.is_finalizing():
                with wrap_os_errors(), isolate_process():
                    writer.save_checkpoint()
            raise
        except Exception:
            if not (resume or writer.next_save_time):
                remove_files(paths)
            raise


def remove_files(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


# ---- Training and replay -------------------------------------------------------------------------


def make_run_name(config: Config) -> str:
    name = re.sub(r"[^\w-]", "_", config.env) if isinstance(config.env, str) else "custom"
    return f"runs/{name}_{time.strftime('%Y%m%d-%H%M%S')}_{os.urandom(3).hex()}"


def train(config: Config, *, resume: bool = False, **overrides: Any) -> Generator[Record]:
    """Train one agent. After each iteration, yield its row of progress.csv, with "folder" added.

    `resume` continues the run in `config.out`. `overrides` are keyword arguments of Sauna.
    """
    directory = Path(config.out or ("." if resume else make_run_name(config)))
    path = directory.absolute()  # the caller or the environment may change the current directory
    with closing(run_iterations(config, path, resume, overrides)) as rows:
        while True:
            with isolate_process(path if resume else None):
                row = next(rows, None)
            if row is None:
                return
            yield row | {"folder": directory}  # the caller's own process-wide state applies here


def run_iterations(
    config: Config, path: Path, resume: bool, overrides: Record
) -> Generator[Record]:
    if resume:
        saved, metadata = read_config(path)
        check_unchanged(serialize_config(saved), serialize_config(config), "config.json")
        check_unchanged({"pieces": metadata["pieces"]}, {"pieces": sorted(overrides)}, "the run")
        if config.steps < saved.steps:
            raise Error(f"--steps can only extend a run: {config.steps} is less than {saved.steps}")
    with wrap_errors("out of memory; decrease --batch-size", MemoryError), ExitStack() as stack:
        envs = [stack.enter_context(closing(Environment(config))) for _ in range(config.actors)]
        if len({id(getattr(x.env, "unwrapped", x.env)) for x in envs}) < config.actors:
            raise Error(f"--actors {config.actors} needs `env` to return a new instance per call")
        check_memory(config, envs[0])
        sauna = Sauna(config, envs, **overrides)
        if type(sauna.optimizer) is torch.optim.Adam and "make_optimizer" not in overrides:
            vars(sauna.optimizer)["step"] = partial(step_adam, sauna.optimizer, sauna.parameters)
        if config.compile:
            vars(sauna)["compute_loss"] = compile_loss(sauna)
        elif "make_agent" not in overrides:
            inline_layers(sauna.agent)
        writer = RunWriter(path, sauna, overrides)
        stack.enter_context(open_run(writer, resume))
        for rollout, batch in sauna.run():
            tensors = sauna.parameters, *sauna.agent.buffers(), *sauna.reward_normalizer.buffers()
            if not all(tensor.isfinite().all() for tensor in tensors):
                raise Error(f"the weights or normalizers are not finite at step {sauna.env_steps}")
            with wrap_errors(f"cannot write to {path}", OSError):
                row = writer.record_iteration(rollout, batch)
            del rollout, batch
            yield row


class Policy:
    """A saved agent, with its normalizer frozen:  policy = Policy(directory);  policy(observation)

    Actions are sampled, as in training, unless `deterministic`. A run that was trained with a
    function as its `env`, or with a `make_agent`, needs it again here.
    """

    def __init__(
        self,
        folder: str | Path,
        *,
        deterministic: bool = False,
        seed: int = 0,
        env: Callable[..., gym.Env] | None = None,
        make_agent: Callable[..., Agent] | None = None,
    ) -> None:
        config, metadata = read_config(folder)
        if "make_agent" in metadata["pieces"] and not make_agent:
            raise Error(f"{folder} has a custom agent: pass make_agent to Policy, in Python")
        self.config = replace(config, env=env or config.env)
        self.rng = None if deterministic else np.random.default_rng(seed)
        with isolate_process(folder), closing(Environment(self.config)) as self.adapter:
            with seed_initialization(config.seed):
                self.agent = (make_agent or Agent)(*self.adapter.agent_arguments, config).eval()
            load_checkpoint(Path(folder), config, self.agent, self.adapter)
            self.predict = make_predictor(self.agent, self.adapter.state)

    def __call__(self, observation: object) -> Array | int:
        policy, _, _ = self.predict(self.adapter.convert_observation(observation))
        return self.adapter.convert_action(policy.sample(self.rng))


def render_frame(env: gym.Env) -> Array:
    viewer = getattr(env.unwrapped, "mujoco_renderer", None)
    if viewer and viewer.camera_id == -1:  # Gymnasium's default camera does not follow the robot
        viewer.camera_id = mujoco.mj_name2id(viewer.model, mujoco.mjtObj.mjOBJ_CAMERA, "track")
    hint = " (without a display, install Mesa's EGL or set MUJOCO_GL=osmesa)" if viewer else ""
    with wrap_errors(f"--video cannot render mode 'rgb_array'{hint}"):
        return np.array(env.render(), np.uint8)


def play_episodes(
    policy: Policy, episodes: int, seed: int = 0, video: str | Path = "", render: bool = False
) -> Iterator[float]:
    """Yield each episode's return. `video` names a GIF of the first episode, up to 500 frames."""
    options = {"render_mode": "rgb_array" if video else "human"} if video or render else {}
    metadata, frames = policy.adapter.env.metadata, []
    # Gymnasium can show "rgb_array" frames in a window too.
    if options and not {options["render_mode"], "rgb_array"} & {*metadata.get("render_modes", [])}:
        raise Error(f"the environment has no render mode {options['render_mode']!r}")
    fps = metadata.get("render_fps") or 25
    frame_skip = math.ceil(fps / 25)  # browsers slow down a GIF with a much higher frame rate
    with closing(Environment(policy.config, **options)) as env:
        for episode in range(episodes):
            state, episode_return = env.reset(seed + episode), 0.0
            for t in range(100_000):  # some environments have no time limit
                if video and episode == 0 and t % frame_skip == 0 and t < 500 * frame_skip:
                    frames.append(render_frame(env.env))
                state, reward, *dones = env.step(policy.predict(state)[0].sample(policy.rng))
                episode_return += reward
                if any(dones):
                    break
            else:
                print("this episode was truncated after 100,000 steps", file=sys.stderr)
            if video and episode == 0:
                with wrap_errors(f"cannot write --video {video}", OSError):
                    imwrite(Path(video), frames, duration=1000 * frame_skip / fps, loop=0)
            yield episode_return


# ---- The command line ----------------------------------------------------------------------------

PLAY_DEFAULTS: Record = {"episodes": 10, "video": "", "render": False, "deterministic": False}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {' '.join(message.split())}\n")  # one line, without the usage

    def add_config_flags(self, exclude: Sequence[str] = ()) -> None:
        """Add a flag for each field of Config. Only the flags that were given reach the result."""
        for setting in (setting for setting in fields(Config) if setting.name not in exclude):
            text = f"{setting.metadata.get('help', '')} (default: {setting.default})"
            options: Record = {"help": text.replace("%", "%%"), "default": argparse.SUPPRESS}
            if setting.type is bool:
                options["action"] = argparse.BooleanOptionalAction
            elif setting.type == Sequence[int]:
                options["nargs"] = "+"
            self.add_argument(format_flag(setting.name), **options)


def make_parser() -> Parser:
    parser = Parser("sauna", argument_default=argparse.SUPPRESS, allow_abbrev=False)
    parser.description = "Train PPO with SAUNA's filter, or replay an agent."
    parser.add_config_flags()
    add_flag = parser.add_argument
    add_flag("--resume", metavar="DIR", help="resume a stopped run; with --steps, extend it")
    add_flag("--play", metavar="DIR", help="replay a saved agent")
    add_flag("--episodes", help="with --play: number of episodes (default: 10)")
    add_flag("--deterministic", action="store_true", help="with --play: use the policy's mode")
    add_output_flag = parser.add_mutually_exclusive_group().add_argument
    add_output_flag("--video", metavar="FILE.gif", help="with --play: record the first episode")
    add_output_flag("--render", action="store_true", help="with --play: show the agent in a window")
    return parser


def prepare_process(env: object, seed: int) -> None:
    """Seed the global generators, which an environment may use, and let `module:Id-v0` be found."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)
    module = re.match(r"([^.:]+).*:", str(env))
    if module and PathFinder.find_spec(module[1], [os.getcwd()]):
        sys.path.append(os.getcwd())


def run_play_command(play: str, seed: Any = 0, **flags: Any) -> None:
    if training_flags := flags.keys() - PLAY_DEFAULTS:
        raise Error(f"{format_flag(min(training_flags))} cannot be combined with --play")
    episodes, video, render, deterministic = (PLAY_DEFAULTS | flags).values()
    episodes = parse_number("episodes", episodes, int, 1, 1e6)
    seed = parse_number("seed", seed, int, 0, 2**32)
    if video and not video.lower().endswith(".gif"):
        raise Error(f"--video must name a .gif file, not {video}")
    if sys.platform == "linux" and not (os.getenv("DISPLAY") or os.getenv("WAYLAND_DISPLAY")):
        if render:
            raise Error("--render needs a display: set DISPLAY, or use --video")
        if video:  # MuJoCo's headless renderer. It must be selected before an environment exists.
            os.environ.setdefault("MUJOCO_GL", "egl")
    prepare_process(read_config(play)[0].env, seed)
    policy, returns = Policy(play, deterministic=deterministic, seed=seed), []
    for episode_return in play_episodes(policy, episodes, seed, video, render):
        returns.append(episode_return)
        print(f"episode {len(returns):3}  return {episode_return:10.2f}", flush=True)
    actions = "the mode (a Gaussian's mean)" if deterministic else "sampled, as in training"
    statistics = f"standard deviation {np.std(returns):.2f}, mean return {np.mean(returns):.2f}"
    print(f"actions are {actions}; {statistics}")


def run_train_command(resume: str | None = None, **flags: Any) -> None:
    if play_flags := flags.keys() & PLAY_DEFAULTS:
        raise Error(f"{format_flag(min(play_flags))} requires --play")
    if resume is not None and "out" in flags:
        raise Error("--out cannot be combined with --resume: a run stays in its directory")
    config = Config(**flags) if resume is None else replace(read_config(resume)[0], **flags)
    config = replace(config, out=config.out or make_run_name(config))
    directory = shlex.quote(Path(config.out or ".").as_posix())
    prepare_process(config.env, config.seed)
    try:
        with closing(train(config, resume=resume is not None)) as rows:
            print_progress(rows, config.steps, directory)
    except KeyboardInterrupt:
        print(f"\ninterrupted: continue with --resume {directory}", file=sys.stderr)
        raise


def print_progress(rows: Iterator[Record], total: int, directory: str) -> None:
    """On a terminal, a progress bar and a row for each 5% of the run. In a pipe, every row."""
    if (first_row := next(rows, None)) is None:
        return print(f"{directory} is already finished; extend it with --resume and --steps")
    print(f"run directory: {directory}\n      steps  done      return  rejected       Vex  steps/s")
    first_steps, start, previous_steps = first_row["env_steps"], time.perf_counter(), -total
    options: Record = {"unit": "step", "unit_scale": True, "leave": False, "disable": None}
    with tqdm(total=total, initial=first_steps, file=sys.stdout, **options) as bar:
        for row in chain([first_row], rows):
            steps = row["env_steps"]
            bar.update(steps - bar.n)
            if bar.disable or 20 * steps // total > 20 * previous_steps // total:
                speed = round((steps - first_steps) / (time.perf_counter() - start + 1e-9)) or "-"
                line = f"{steps:11,} {steps / total:5.0%} {row['return_mean']:11.2f}"
                bar.write(f"{line} {row['rejected']:9.2%} {row['vex_batch']:9.3f} {speed:>8}")
                sys.stdout.flush()
            previous_steps = steps
    print(f"finished: replay with --play {directory}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = make_parser()
    flags = vars(parser.parse_args(argv))
    try:
        run_directory = flags.get("play", flags.get("resume"))
        with isolate_process(run_directory), patch.object(sys, "path", sys.path.copy()):
            (run_play_command if "play" in flags else run_train_command)(**flags)
    except (Error, gym.error.DependencyNotInstalled) as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
