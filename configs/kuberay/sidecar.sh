#!/bin/bash
# Keeps a driver running, and submits a new one whenever the ConfigMap changes: sidecar.sh FILE
# It never ends by itself, since a pod with a finished container is not ready, and leaves its Services.
set -um # Each keep-driver.sh gets a process group of its own, which one signal ends.
config=${1:?Name the configuration file.}
trap 'exit 0' TERM

while true; do
    submitted=$(cksum <"$config")
    keep-driver.sh "$config" &
    while [[ $(cksum <"$config") == "$submitted" ]]; do
        sleep 2
    done
    # The old driver is a Ray job, and runs on until the new one has taken over.
    kill %keep-driver 2>/dev/null
    wait
done
