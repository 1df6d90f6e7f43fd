#!/bin/sh
# Keeps a driver running on this machine's Ray head: keep-driver.sh /absolute/path/of/slotbook.yaml
# With SLOTBOOK_ENV, Slotbook runs from that virtual environment instead of Ray's, which is how it is upgraded.
# It ends once its driver has been superseded, undeployed, or stopped with `ray job stop`.
set -u
config=${1:?Name the configuration file.}
export RAY_API_SERVER_ADDRESS="${RAY_API_SERVER_ADDRESS:-http://127.0.0.1:8265}"
export PYTHONUNBUFFERED=1 # `ray job submit` does not flush the job's output.
runtime_env={}
if [ -n "${SLOTBOOK_ENV:-}" ]; then
    bin=$SLOTBOOK_ENV/bin
    runtime_env="{\"py_executable\": \"$bin/python\", \"env_vars\": {\"PATH\": \"$bin:$PATH\"}}"
fi

while true; do
    job=slotbook-$(date -u +%Y%m%d-%H%M%S)-$$
    ray job submit --submission-id "$job" --runtime-env-json "$runtime_env" -- slotbook deploy --config "$config"
    # The exit status is not used, since it is also 0 when the stream of output ends while the job still runs.
    if ray job status "$job" 2>&1 | grep -Eq "Job '$job' (succeeded|was stopped)"; then
        exit 0
    fi
    echo "The driver has failed, or Ray's head does not answer. It is submitted again in 5 s." >&2
    sleep 5
done
