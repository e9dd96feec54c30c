#!/usr/bin/env bash
# Sets up an environment, then runs `orchestrator smoke` with these arguments.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
set_up

# Called from a folder with no registry of its own, it uses the clone's.
if [ -z "${LOCAL_LLM_MODELS_TOML:-}" ] && [ ! -e models.toml ] && [ ! -e models.halo.toml ]; then cd "$root"; fi
exec "$venv/bin/spark-new-models-smoke" "$@"
