#!/bin/bash
#SBATCH --job-name=node2vec
#SBATCH --nodes=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=8G
#SBATCH --time=12:00:00
#
# From the folder of node2vec.py, in an environment that has shard-etl:
#
#   sbatch node2vec.sbatch edges.tsv embeddings.parquet --p 0.25 --q 0.25             trains with gensim
#   sbatch --gpus=1 node2vec.sbatch edges.tsv embeddings.parquet --p 0.25 --q 0.25    trains with PyTorch
#
# The build reads its cores and memory from the allocation. A job that runs again reuses walks that are complete.
set -euo pipefail

# Slurm runs a copy of this script, so node2vec.py is not beside it.
exec "${PYTHON:-python}" "${NODE2VEC:-${SLURM_SUBMIT_DIR:-.}/node2vec.py}" "$@"
