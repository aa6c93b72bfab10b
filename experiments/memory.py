"""Print the peak memory of a run at each tenth of its steps (Linux). Give settings as JSON.

python -m experiments.memory '{"env": "CartPole-v1", "steps": 1e7}'
"""

import json
import resource
import sys
from tempfile import TemporaryDirectory

import sauna

if __name__ == "__main__":
    with TemporaryDirectory() as out:
        config, tenths = sauna.Config(**json.loads(sys.argv[1]), out=out), 0
        for row in sauna.train(config):
            if 10 * row["env_steps"] // config.steps > tenths:
                tenths = 10 * row["env_steps"] // config.steps
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
                print(f"{row['env_steps']:12,} steps  {peak:6.1f} MB", flush=True)
