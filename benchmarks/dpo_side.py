"""lehr's side in DPO: trains a run file. Prints its losses, and its time up to the last step's end."""

import json
import sys
import time

import lehr


class Clock(lehr.Callback):
    def on_setup(self, trainer: lehr.Trainer) -> None:
        self.started = time.perf_counter()
        self.losses: list[float] = []

    def on_step(self, trainer: lehr.Trainer, metrics: dict) -> None:
        self.seconds = time.perf_counter() - self.started
        self.losses.append(metrics["loss"])


if __name__ == "__main__":
    lehr.Trainer(lehr.load_run(*sys.argv[1:]), [clock := Clock()]).train()
    print(json.dumps({"seconds": clock.seconds, "losses": clock.losses}))
