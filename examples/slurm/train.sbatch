#!/bin/bash
# Trains a recipe on a Ray cluster that spans a Slurm allocation. Activate trimtab's environment, and then run:
#
#     sbatch --nodes=2 --gpus-per-node=8 --time=4:00:00 train.sbatch recipe.yaml [key=value ...]
#
# Before the time limit or a preemption, the run saves a checkpoint, and the job is requeued to resume from it.
# The same arguments are used again then, so never pass --restart or --from-step.
#
#SBATCH --job-name=trimtab
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning must leave time for one update and one checkpoint.
#SBATCH --signal=B:USR1@300
set -euo pipefail
max_requeues=100  # A job that is too short to finish a step would otherwise come back forever.

if (($# == 0)); then
    echo "Usage: sbatch [OPTION ...] train.sbatch RECIPE [key=value ...]" >&2
    exit 2
fi
for argument; do
    if [[ $argument == --restart || $argument == --from-step* ]]; then
        echo "$argument would undo the job's work each time it is requeued. Set a new run.dir instead." >&2
        exit 2
    fi
done

# Only this job knows the token. It stays in the environment, since other users can read command lines.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

# Print this node's address. Change it if Ray should use another network.
node_address() {
    python -c 'import socket; print(socket.gethostbyname(socket.gethostname()))'
}

# Run `ray start` with usage statistics off, and with SIGTERM and SIGUSR1 blocked. Ray's workers can then still save
# when Slurm signals every process. Slurm kills them when the job ends.
start_ray() {
    python -m trimtab.cluster.node "$(node_address)" "$@" >/dev/null
}

# Run on every node: join the cluster, and report that. At the start of a preemption's grace time, Slurm signals the
# job's steps and not the batch script, so pass that signal on.
run_node() {
    trap 'scancel --quiet --batch --signal=USR1 "$SLURM_JOB_ID"' TERM USR1
    mkdir -m 700 "$RAY_TMPDIR" 2>/dev/null || [[ -O $RAY_TMPDIR && ! -L $RAY_TMPDIR ]] || { echo failed; exit 1; }
    start_ray --address="$1" --num-cpus="$SLURM_CPUS_ON_NODE" || { echo failed; exit 1; }
    echo ready
    while true; do sleep 3600 & wait $! || true; done
}
export -f node_address start_ray run_node

signaled=false trainer=
on_signal() {
    signaled=true
    if [[ $trainer ]]; then kill -USR1 "$trainer" 2>/dev/null || true; else exit 130; fi
}

# Requeue an unfinished run after a signal. A job that is cancelled, or that Slurm requeues itself, is not RUNNING.
on_exit() {
    local status=$?
    trap '' TERM USR1
    if ((status != 0)) && $signaled && [[ $(squeue -h -j "$SLURM_JOB_ID" -o %T) == RUNNING ]]; then
        if ((${SLURM_RESTART_COUNT:-0} < max_requeues)); then
            echo "Requeuing job $SLURM_JOB_ID."
            scontrol requeue "$SLURM_JOB_ID"
        else
            echo "The job has been requeued $max_requeues times. Submit it again to resume." >&2
        fi
    fi
    [[ -z ${nodes:-} ]] || { kill "$nodes" && kill -CONT "$nodes"; } 2>/dev/null || true
    exit $status
}
trap on_signal TERM USR1
trap on_exit EXIT

# The head offers no devices, and has no dashboard. Ray's logs and sockets are in a folder that only you can open.
# It must be on each node's own disk.
RAY_TMPDIR=$(mktemp -d "${RAY_TMPDIR:-/tmp}/ray-XXXXXXXX")
export RAY_TMPDIR
head=$(node_address):$(python -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
start_ray --head --port="${head#*:}" --num-cpus=0 --num-gpus=0

exec {reports}< <(exec srun --ntasks="$SLURM_JOB_NUM_NODES" --ntasks-per-node=1 --cpu-bind=none --export=ALL \
    --no-kill --kill-on-bad-exit=0 --wait=0 bash -c 'run_node "$0"' "$head")
nodes=$!
for ((ready = 0; ready < SLURM_JOB_NUM_NODES; ready++)); do
    read -r -u "$reports" report || report=failed
    [[ $report == ready ]] || { echo "Ray could not start on every node." >&2; exit 1; }
done
kill -STOP "$nodes"  # srun answers SIGTERM by killing its tasks. While it is stopped, the signal waits.

# A node that is lost is not replaced in an allocation, so there is little to wait for.
python -u -m trimtab train "$1" resources.node_wait_minutes=1 "${@:2}" resources.ray_address="$head" &
trainer=$!
while kill -0 "$trainer" 2>/dev/null; do wait "$trainer" || true; done  # A signal ends a wait early.
wait "$trainer"
