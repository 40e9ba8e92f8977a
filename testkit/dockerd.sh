#!/usr/bin/env bash
# A Docker daemon with all its state in the folder $1. Run it under isolated.sh: there it touches
# neither the machine's network nor another daemon. Arguments after the folder go to dockerd.
set -euo pipefail
mount -t tmpfs run /run
exec dockerd -H "unix://$1/socket" --data-root "$1/data" --exec-root /run/docker \
  --pidfile /run/docker.pid --config-file <(echo '{}') \
  --iptables=false --bridge=none --ip-forward=false --ip-masq=false "${@:2}"
