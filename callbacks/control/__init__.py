"""The callbacks that control a run: checkpoints, logs, stop signals and the weight average."""
