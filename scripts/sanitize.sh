#!/usr/bin/env bash
# Runs kernel tests under compute-sanitizer's memcheck, and lists the Triton kernels that they launched.
# It fails on any finding, failed test or time-out, if a kernel never ran, or if a planted overrun is missed.
# Usage: scripts/sanitize.sh. Logs go to $RESULTS/sanitize, and each process has $LIMIT seconds.
set -uo pipefail
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-python3} LIMIT=${LIMIT:-225} LOGS=${RESULTS:-build/results}/sanitize
SANITIZER=${SANITIZER:-$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer)}
if [[ -z $SANITIZER ]]; then
    echo "There is no compute-sanitizer: install the CUDA toolkit, or give its path in SANITIZER" >&2
    exit 2
fi
mkdir -p "$LOGS"
rm -f "$LOGS"/*.{log,findings,kernels}
export PYTHONPATH=$PWD/src${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 OMP_NUM_THREADS=1
# Each tensor is then an allocation of its own, whose ends the sanitizer knows. No test here makes a graph.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
export RIMURU_TEST_WHOLE=1 # a sample of a group might leave out a kernel

# A process for each, as `files: pytest's -k`. Compiling takes most of the time, so the shapes are the small,
# awkward ones. The mailbox's tests answer between launches: a slow kernel cannot run out its bounded wait.
declare -A groups=(
    [rope]="attention image_rows: rope or fp8_pages_round or turns"
    [attend]="attention: streams or sinks"
    [latents]="latent_attention: test"
    [sparse]="sparse_attention: test"
    [experts]="moe: awkward or route or combine"
    [formats]="moe: every_format"
    [lossless]="lossless: gpu_multiplies or gpu_experts_at_awkward or one_tokens or garbage"
    [linear]="quantised: awkward or (each_weight and (fp4 or 96 or 64)) or piece_by_piece"
    [ggml]="ggml_reads: are_read or slices or embedding"
    [recurrent]="recurrent window image_rows: new_and_resumed or ((in_a_window or seen_whole) and triton)"
    [chunked]="recurrent: chunked_form"
    [compressed]="compressed_attention sinkhorn: not 4096"
    [ngrams]="ngrams streams: not 2560"
    [lanes]="mailbox disk_mailbox row_reader pages misses: triton or 12-30 or split or (every_type and BF16)"
    [small]="gates residual top_k nucleus: test"
    [dense]="dense held: not (5120 or 2048-4096)"
)

declare -A pids
start() {
    RIMURU_LAUNCHES=$LOGS/$1.kernels timeout --kill-after 5 "$LIMIT" \
        "$SANITIZER" --tool memcheck --error-exitcode 86 --padding 1024 --report-api-errors no \
        --target-processes all --launch-timeout "$LIMIT" --print-limit 10 --log-file "$LOGS/$1.findings" \
        "$PYTHON" "${@:2}" >"$LOGS/$1.log" 2>&1 </dev/null &
    pids[$1]=$!
}
trap 'kill $(jobs -p) 2>/dev/null; exit 130' INT TERM

start overrun -m tests.kernels.sanitizing overrun
for name in "${!groups[@]}"; do
    files=()
    for file in ${groups[$name]%%:*}; do files+=("tests/kernels/test_$file.py"); done
    : >"$LOGS/$name.kernels"
    start "$name" -m pytest -v -p tests.kernels.sanitizing -p no:cacheprovider "${files[@]}" -k "${groups[$name]#*: }"
done

status=0
fail() {
    status=1
    echo "$1: FAILED: $2"
    head -n 30 "$LOGS/$1.findings"
    tail -n 15 "$LOGS/$1.log"
}
wait "${pids[overrun]}"
if grep -qs "Invalid __global__ read" "$LOGS/overrun.findings"; then
    echo "overrun: the planted fault was found"
else
    fail overrun "the planted fault was not found, so a clean result would prove nothing"
fi
for name in "${!groups[@]}"; do
    wait "${pids[$name]}"
    case $? in
    0)
        if grep -qs "ERROR SUMMARY: 0 errors" "$LOGS/$name.findings"; then
            echo "$name: no findings; $(tail -n 1 "$LOGS/$name.log" | tr -d =)"
        else
            fail "$name" "the sanitizer gave no clean summary"
        fi
        ;;
    86) fail "$name" "the sanitizer has findings" ;;
    124 | 137) fail "$name" "it was stopped after $LIMIT s" ;;
    *) fail "$name" "its tests did not pass" ;;
    esac
done
"$PYTHON" -m tests.kernels.sanitizing report "$LOGS"/*.kernels || status=1
echo "Ended with status $status after $SECONDS s"
exit $status
