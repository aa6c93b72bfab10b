"""§6.3's variants of the batch."""

import sauna
from sauna import Agent, Array, Batch, Config, Step


def make_state_count_batch(agent: Agent, rollout: Step, accepted: Array, config: Config) -> Batch:
    """§6.3, "Adjusting state count": weight Eq. 6 by visited over accepted transitions.

    The paper gives the ratio, but not where it applies. The policy gradient theorem concerns Eq. 6
    alone, and scaling the advantages scales that term.
    """
    batch = sauna.make_batch(agent, rollout, accepted, config)
    return batch._replace(advantages=batch.advantages * (len(rollout.state) / len(accepted)))


def make_adjusted_batch(agent: Agent, rollout: Step, accepted: Array, config: Config) -> Batch:
    """§6.3, "Adjusted Vex":  1 − (1 − Vex)·(n − 1)/(n − p − 1),  the adjusted R².

    The paper does not give p. We count the state's features, as a regression would: the critic has
    more weights than a batch has rows. A last batch too short for the formula is left unadjusted.
    """
    batch = sauna.make_batch(agent, rollout, accepted, config)
    n, p = batch.states.shape
    return batch._replace(vex=1 - (1 - batch.vex) * (n - 1) / (n - p - 1)) if n > p + 1 else batch


def make_a2c_batch(agent: Agent, rollout: Step, accepted: Array, config: Config) -> Batch:
    """A2C does not standardize its advantages."""
    batch = sauna.make_batch(agent, rollout, accepted, config)
    return batch._replace(advantages=batch.returns - batch.values)
