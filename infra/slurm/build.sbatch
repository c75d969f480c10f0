#!/usr/bin/env bash
# The driver of a build: sbatch infra/slurm/build.sbatch infra/slurm/clicks.yaml
# If it is preempted, the next run goes on from the work that is done.
#SBATCH --job-name=etl-build
#SBATCH --cpus-per-task=2
#SBATCH --mem=8G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --dependency=singleton
set -euo pipefail

exec etl build "${1:?give the spec}" "${@:2}"
