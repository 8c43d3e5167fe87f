#!/usr/bin/env bash
# prepare_instance.sh v1 CATEGORY NETWORK PROPERTY
# An instance needs no preparation, and the rules allow no analysis here.
[ "${1:-}" = v1 ] && [ $# -eq 4 ] || { echo "usage: $0 v1 CATEGORY NETWORK PROPERTY" >&2; exit 1; }
