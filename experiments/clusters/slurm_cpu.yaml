# A SLURM cluster without GPUs: for trying the launch path with preset=toy.
cluster:
  hours: 1
  cpus_per_task: 1
  warning_seconds: 60
trainer:
  accelerator: cpu
