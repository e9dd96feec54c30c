#!/usr/bin/env bash
# Sets up an environment, then runs `orchestrator smoke` with these arguments.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
set_up
exec "$venv/bin/spark-new-models-smoke" "$@"
