"""`+gradients`: log the L1 norms of the first and last layers' gradients, for Fig. 4.

The first layer is the actor's (with `+shared`, the only one). The last is all the heads together.
The paper does not say if its norms come before or after clipping, so both are logged.
"""

from contextlib import closing

import torch
from torch import Tensor, nn

import sauna

from .context import Run

COLUMNS = ["updates", "first_layer", "last_layer", "first_layer_clipped", "last_layer_clipped"]
UPDATES_PER_ROW = 320


def make_layer_masks(agent: sauna.Agent) -> Tensor:
    """Two rows over the flat parameters: 1 at the first layer's weights, and 1 at the heads'."""
    actor = [layer for layer in (*agent.trunk, *agent.actor) if isinstance(layer, nn.Linear)]
    groups = [actor[0].weight], [actor[-1].weight, agent.critic[-1].weight]
    masks = [
        [torch.full((p.numel(),), any(p is x for x in group)) for p in agent.parameters()]
        for group in groups
    ]
    return torch.stack([torch.cat(mask) for mask in masks]).float()


class GradientLoggingAdam(torch.optim.Adam):
    """Clips the gradient itself, and appends its mean norms to the run's gradients.csv."""

    def __init__(self, run: Run, parameters: list[Tensor], lr: float) -> None:
        super().__init__(parameters, lr=lr, **sauna.make_adam.keywords)
        with closing(sauna.Environment(run.config)) as env, sauna.seed_initialization(0):
            agent = sauna.Agent(*env.agent_arguments, run.config)
        self.run, self.masks = run, make_layer_masks(agent)
        self.norms: list[Tensor] = []
        self.register_step_pre_hook(lambda *_: self.clip_and_log())

    def clip_and_log(self) -> None:
        (vector,) = self.param_groups[0]["params"]
        unclipped = self.masks @ vector.grad.abs()
        sauna.clip_gradient_norm(vector.grad, self.run.config.max_grad_norm)
        self.norms.append(torch.cat([unclipped, self.masks @ vector.grad.abs()]))
        update_count = int(self.state[vector].get("step", 0)) + 1
        if update_count % UPDATES_PER_ROW == 0:
            with open(self.run.directory / "gradients.csv", "a") as file:
                print(update_count, *torch.stack(self.norms).mean(0).tolist(), sep=",", file=file)
            self.norms.clear()
