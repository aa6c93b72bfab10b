"""`+separate-clip`: clip the actor's gradient and the critic's, each to its own norm.

Under one global norm, a large Vex gradient also scales down the policy's. Here it cannot, so a
difference between `sauna` and `ppo` that this control removes was caused by the clipping.
"""

from contextlib import closing

import torch
from torch import Tensor

import sauna

from .context import Run


class SeparateClipAdam(torch.optim.Adam):
    def __init__(self, run: Run, parameters: list[Tensor], lr: float) -> None:
        if run.config.shared:
            raise sauna.Error("separate-clip needs separate trunks, so it cannot be shared")
        super().__init__(parameters, lr=lr, **sauna.make_adam.keywords)
        with closing(sauna.Environment(run.config)) as env, sauna.seed_initialization(0):
            agent = sauna.Agent(*env.agent_arguments, run.config)
        self.critic_size = sum(parameter.numel() for parameter in agent.critic.parameters())
        self.max_norm = run.config.max_grad_norm
        self.register_step_pre_hook(lambda *_: self.clip_gradients())

    def clip_gradients(self) -> None:
        (vector,) = self.param_groups[0]["params"]
        for gradient in vector.grad.tensor_split([-self.critic_size]):  # the critic comes last
            sauna.clip_gradient_norm(gradient, self.max_norm)
