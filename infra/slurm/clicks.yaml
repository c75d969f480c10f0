# A build whose workers are Slurm jobs. It needs dask-jobqueue, and the same environment on every node.
source: {path: /shared/raw/clicks}
output: /shared/datasets/clicks
cluster:
  class: dask_jobqueue.SLURMCluster
  workers: 64
  options: {cores: 8, processes: 8, memory: 32GiB, walltime: "02:00:00", local_directory: /tmp}
split: {fractions: {train: 0.99, validation: 0.01}}
features:
  dense: {type: number, columns: ["I*"], missing: 0, transform: log1p}
  sparse: {type: category, columns: ["C*"], min_count: 5, max_size: 10000000}
  label: {type: label, column: label}
