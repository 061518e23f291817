"""An extra loss term: a penalty on confident predictions (Pereyra et al., 2017).

python examples/loss_term.py TEXTS [key=value ...]
lehr train --data TEXTS --plugin examples/loss_term.py objective.terms.confidence=0.1
"""

import sys

import lehr


def confidence(forward: lehr.Forward):
    """A value for each position. lehr averages it over the step's targets, and logs it by this name."""
    log_probabilities = forward.logits().log_softmax(-1)
    return (log_probabilities.exp() * log_probabilities).sum(-1)  # the negative entropy


if __name__ == "__main__":
    settings = {
        "output": "runs/loss-term",
        "model": "1m",
        "objective": {"terms": {"confidence": 0.1}},
        "phases": [{"steps": 100}],
    }
    run = lehr.load_run(settings, *sys.argv[2:], data=sys.argv[1])
    lehr.train(run, plugins={"confidence": confidence})
