#!/usr/bin/env bash
# `ensbench train` on the given GPUs, which share the members among themselves.
# bash utils/train_on_gpus.sh 0,1,2,3 --method regular --dataset CIFAR10 --arch VGG16BN --members 100
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../train/launch.sh"
export CUDA_VISIBLE_DEVICES=${1:?give the GPUs first, as in 0,1,2,3}
launch "${@:2}"
