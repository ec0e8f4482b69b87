#!/usr/bin/env bash
# bash train/train_sse_mcmc.sh DATASET ARCH RUN MODELS_DIR DATA_PATH SSE|cSGLD [any flag of `ensbench train sse|csgld`]
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/launch.sh"
shopt -s nocasematch
[[ ${6-} == sse || ${6-} == csgld ]] || usage
launch_run "$6" "${@:1:5}" "${@:7}"
