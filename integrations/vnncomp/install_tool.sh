#!/usr/bin/env bash
# install_tool.sh v1
set -euo pipefail
[ "${1:-}" = v1 ] || { echo "usage: $0 v1" >&2; exit 1; }
cd "$(dirname "$0")/../.."

# The demo installs into .venv and compiles one kernel. No instance should pay for the others.
make demo
for kernel in search.quadratic.tree pwl.branching.tightening; do
    .venv/bin/python -c "from lyapcert.engines.$kernel import first_walk; first_walk()"
done
