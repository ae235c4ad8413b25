#!/bin/bash
# One shard of a grid for each task of a job array. Its arguments go to jaxbench run:
#
#   sbatch --wait shards.sbatch linalg --benchmark_filter=^svd/
#   jaxbench merge shard-*.json --out results.json
#
#SBATCH --job-name=jaxbench
#SBATCH --array=1-4
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --time=1:00:00
#SBATCH --output=shard-%a.log
#SBATCH --open-mode=append

# Set SHARDS to submit only some tasks again: SHARDS=4 sbatch --array=3 shards.sbatch ...
shard="$SLURM_ARRAY_TASK_ID/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}"
exec jaxbench run --shard "$shard" --resume --benchmark_out="shard-$SLURM_ARRAY_TASK_ID.json" "$@"
