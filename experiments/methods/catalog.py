"""The built-in methods: dictionaries of Config fields, `sauna.train` keywords and OPTIONS."""

from functools import partial

import torch

import sauna
from sauna import Record

from . import atari, authors, batches, clipping, filters, gradients, quantile
from .context import WithRun

OPTIONS = {
    "rate": "a random control's rejection rate",
    "match": "the method whose measured rejection rate a random control copies",
    "make_env": "a function of the environment id that builds the environment",
    "wrapper_id": "the id of an environment that wraps the one given as its `name` argument",
    "optimizer_clips": "the optimizer clips the gradient, so `sauna.train` must not",
    "counts_accepted": "train on until `steps` transitions are accepted, unless `lr_decay`",
    "revision": "increases when a built-in method changes, so that its older runs are not pooled",
}

PPO: Record = {"rho": 0, "c2": 0}
RANDOM_FILTER: Record = {"make_filter": WithRun(filters.RandomFilter)}
# A2C is PPO with one epoch on the whole batch, where every ratio is 1 and nothing is clipped. The
# paper gives no settings. We take the usual 16 actors of 5 steps and RMSprop's, as in Tianshou's
# MuJoCo example: with PPO's T, a run would have only 488 updates, and would hardly learn.
A2C: Record = {
    "epochs": 1,
    "actors": 16,
    "batch_size": 16 * 5,
    "minibatch_size": 16 * 5,
    "lam": 1,
    "lr": 7e-4,
    "make_batch": batches.make_a2c_batch,
    "make_optimizer": partial(torch.optim.RMSprop, alpha=0.99, eps=1e-5),
}
# Ours: one set of flags for every task. docs/extensions.md says how they were chosen.
RECIPE: Record = {
    "sigma": 0.6,
    "recompute": True,
    "gamma": 0.995,
    "lam": 0.93,
    "clip": 0.1,
    "lr": 6e-4,
    "minibatch_size": 128,
    "hidden": (128, 128),
    "actors": 16,
}

METHODS: dict[str, Record] = {
    "ppo": PPO,
    "sauna": {},
    "no-filter": {"rho": 0},
    "mean": {"make_filter": filters.make_mean_filter},
    "empirical": {"make_filter": WithRun(filters.make_empirical_filter)},
    "state-count": {"make_batch": batches.make_state_count_batch},
    "adjusted": {"make_batch": batches.make_adjusted_batch},
    "random": PPO | RANDOM_FILTER | {"revision": 2},
    "a2c": A2C | PPO,
    "a2c-sauna": A2C,
    "authors": authors.METHOD,
    # Ours, not the paper's:
    "quantile": {
        "make_filter": quantile.QuantileFilter,
        "make_batch": WithRun(quantile.make_logged_batch),
    },
    "quantile-random": RANDOM_FILTER
    | {"make_batch": quantile.make_trajectory_batch, "match": "quantile"},
    "tuned": RECIPE,
    "tuned-ppo": RECIPE | PPO,
    # To add to a method above:
    "shared": {"shared": True},
    "gradients": {
        "make_agent": sauna.Agent,  # its layer masks are for this agent
        "make_optimizer": WithRun(gradients.GradientLoggingAdam),
        "optimizer_clips": True,
    },
    "separate-clip": {
        "make_agent": sauna.Agent,
        "make_optimizer": WithRun(clipping.SeparateClipAdam),
        "optimizer_clips": True,
    },
    "actors": {"actors": 32, "batch_size": 32 * 512, "minibatch_size": 4096, "epochs": 15},
    "large": {"hidden": (512, 256, 128)},
    "atari": atari.METHOD,
}
