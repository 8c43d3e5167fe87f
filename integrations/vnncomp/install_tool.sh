#!/usr/bin/env bash
# install_tool.sh v1
set -euo pipefail
[ "${1:-}" = v1 ] || { echo "usage: $0 v1" >&2; exit 1; }
cd "$(dirname "$0")/../.."

# The demo installs into .venv and compiles the search, so that no instance pays for that.
make demo
