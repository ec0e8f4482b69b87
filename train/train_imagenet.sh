#!/usr/bin/env bash
# bash train/train_imagenet.sh --method regular|sse|fge|vi [--start I --end J --datapath DIR --dir DIR --worker NAME] [any flag of `ensbench train`]
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/launch.sh"
launch --dataset ImageNet --arch ResNet50 "$@"
