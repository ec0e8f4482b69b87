#!/usr/bin/env bash
# bash utils/fetch_weights.sh imagenet|cifars [MODELS_DIR]
# The deep ensembles that Ashukha et al. 2020 published: 10 GB for ImageNet, 62 GB for the CIFARs, twice that to unpack.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../train/launch.sh"

case ${1-} in
    imagenet) page='https://yadi.sk/d/rdk6ylF5mK8ptw?w=1' ;;
    cifars) page='https://yadi.sk/d/8C5jBz-licWMqQ?w=1' ;;
    *) usage ;;
esac
# Under a hidden name until it is whole, so that no evaluation finds half an ensemble.
target=${2:-models}/deepens_$1 work=${2:-models}/.deepens_$1
if [[ -d $target ]]; then
    echo "$target is already there" >&2
    exit 0
fi
if [[ ! -f $work/whole.zip ]]; then
    command -v yadisk-direct >/dev/null || { echo "first: pip install wldhx.yadisk-direct" >&2; exit 1; }
    mkdir -p "$work"
    link=$(yadisk-direct "$page")
    download() { curl --fail --location --retry 3 --output "$work/part.zip" "$@" --url "$link"; }
    # Status 33: the server cannot go on from where an earlier download stopped.
    download --continue-at - || { (($? == 33)) && download; }
    mv "$work/part.zip" "$work/whole.zip"
fi
python3 -m zipfile --extract "$work/whole.zip" "$work/files" || {
    echo "could not unpack $work/whole.zip. If the disk has room, delete that file and run again" >&2
    exit 1
}
mv "$work/files" "$target"
rm -r "$work"
echo "The weights are in $target" >&2
