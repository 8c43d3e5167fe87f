#!/usr/bin/env bash
# run_instance.sh v1 CATEGORY NETWORK PROPERTY RESULT TIMEOUT
if [ "${1:-}" != v1 ] || [ $# -ne 6 ]; then
  echo "usage: $0 v1 CATEGORY NETWORK PROPERTY RESULT TIMEOUT" >&2
  exit 1
fi
PATH="$(dirname "$0")/../../.venv/bin:$PATH"

lyapcert vnnlib --result "$5" --timeout "$6" -- "$3" "$4"
# Up to 3 the status is an answer, which the result file holds; above it the tool failed.
[ $? -le 3 ]
