# Sourced by the scripts beside it. Calls `ensbench train`, with the value of --method as its METHOD, and translates
# the other flags of the paper's launchers.
launch() {
    local method=regular start='' end='' seed_flags=() flags=() run
    while (($#)); do
        case $1 in
            --method=* | --start=* | --end=* | --datapath=* | --dir=* | --worker=*)
                set -- "${1%%=*}" "${1#*=}" "${@:2}" ;;
        esac
        case $1 in
            --method | --start | --end | --datapath | --dir | --worker)
                [[ -n ${2-} && $2 != --* ]] || exit_with_error "$1 needs a value"
                case $1 in
                    --method) method=$2 ;;
                    --start) start=$2 ;;
                    --end) end=$2 ;;
                    --datapath) flags+=(--data_path "$2") ;;
                    --dir) flags+=(--models_dir "$2") ;;
                    # Workers train different networks under the same run numbers, so each needs its own seed.
                    --worker) seed_flags=(--seed "$(printf %s "$2" | cksum | cut -d ' ' -f 1)") ;;
                esac
                shift ;;
            *) flags+=("$1") ;;
        esac
        shift
    done
    # An active environment comes first, then the one that make sets up.
    PATH="$PATH:$(dirname "${BASH_SOURCE[0]}")/../.venv/bin"
    # A later --seed takes precedence over the worker's.
    set -- ensbench train "$method" ${seed_flags[@]+"${seed_flags[@]}"} "${flags[@]}"
    [[ -n $start$end ]] || exec "$@"
    start=${start:-1} end=${end:-${start:-1}}
    [[ $start =~ ^[0-9]{1,9}$ && $end =~ ^[0-9]{1,9}$ ]] && ((10#$start <= 10#$end)) ||
        exit_with_error "expected run numbers with --start <= --end, got --start $start and --end $end"
    # In one command, runs 1 to N are shared among the GPUs.
    ((10#$start != 1)) || exec "$@" --members $((10#$end))
    for ((run = 10#$start; run < 10#$end; run++)); do
        "$@" --run "$run" || exit
    done
    exec "$@" --run "$run"
}

exit_with_error() {
    echo "ensbench: error: $1" >&2
    exit 2
}

# The paper's positional arguments, after the method: DATASET ARCH RUN MODELS_DIR DATA_PATH, and then any flags.
launch_run() {
    local argument
    for argument in "${2-}" "${3-}" "${4-}" "${5-}" "${6-}"; do
        [[ -n $argument && $argument != -* ]] || usage
    done
    launch --method "$1" --dataset "$2" --arch "$3" --run "$4" --models_dir "$5" --data_path "$6" "${@:7}"
}

# Prints the calling script's second line.
usage() {
    sed -n '2s/^# /usage: /p' "$0" >&2
    exit 2
}
