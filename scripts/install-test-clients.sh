#!/usr/bin/env bash
# What the tests on real clients need: the four coding agents, at the versions that their profiles describe.
# They need npm, and take 1.3 GB.
# No install script runs. The folder's bin/ has a link to each program. Run them only through the tests, which isolate them.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"
packages=(@anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 opencode-ai@1.19.5 @mariozechner/pi-coding-agent@0.73.1)
target=$test_cache/clients

[ "$(cat "$target/complete" 2>/dev/null)" != "${packages[*]}" ] || exit 0
if ! command -v npm >/dev/null; then echo "The client tests need Node.js 20.6 or later, with npm: install it." >&2; exit 3; fi
rm -rf "$target"
mkdir -p "$target/bin"
npm install --prefix "$target" --ignore-scripts --no-package-lock --no-audit --no-fund --loglevel error "${packages[@]}"

# The install scripts would only have linked these, from the packages for this platform.
modules=$target/node_modules
platform=linux-$(node --print process.arch)
ln -s "$modules/@anthropic-ai/claude-code-$platform/claude" "$modules/opencode-$platform/bin/opencode" "$target/bin"
ln -s "$modules/.bin/codex" "$modules/.bin/pi" "$(command -v node)" "$target/bin"
echo "${packages[*]}" >"$target/complete"
