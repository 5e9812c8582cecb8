#!/usr/bin/env bash
# Runs the GPU tests and the benchmarks of docs/performance.md. It needs no network and installs nothing.
# Usage: scripts/gpu_check.sh [PART...]. Results go to $RESULTS; wheels in $WHEELS are put on the path.
set -uo pipefail
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-python3} RESULTS=${RESULTS:-build/results} WHEELS=${WHEELS:-wheels}
MODEL=standin:qwen3-30b-a3b
DECODE=decode-1,decode-4,decode-16,decode-64,decode-256

site=$(mktemp -d)
trap 'rm -r "$site"' EXIT
for wheel in "$WHEELS"/*.whl; do
    [[ -e $wheel ]] && "$PYTHON" -m zipfile -e "$wheel" "$site"
done
export PYTHONPATH=$PWD/src:$site PYTHONUNBUFFERED=1
mkdir -p "$RESULTS"
"$PYTHON" setup.py -q build_ext --inplace

bench() { "$PYTHON" -m rimuru bench "${@:2}" --output "$RESULTS/$1.json"; }

part_tests() { "$PYTHON" -m pytest -q -m 'not real_model' tests/{kernels,experts,layers,engine,checkpoint,bench}; }
part_ranks() {
    "$PYTHON" -m pytest -q tests/distributed/test_one_card.py tests/doctor/test_doctor.py &&
        "$PYTHON" benchmarks/rank_slice.py --output "$RESULTS/slice.json"
}
part_sanitize() { scripts/sanitize.sh; }
part_soak() { "$PYTHON" -m benchmarks.soak --seconds 300 --output "$RESULTS/soak.json"; }
part_kernel() { "$PYTHON" benchmarks/moe_kernel.py && "$PYTHON" benchmarks/quantised_kernel.py; }
part_bus() { bench bus $MODEL --device-memory 32GiB --cpu-threads 0 --cases prefill-8192,$DECODE; }
part_headline() { bench headline $MODEL --device-memory 32GiB --cases tide,prefill-100,prefill-8192,$DECODE; }
part_cpu() {
    bench cpu $MODEL --device-memory 32GiB \
        --cases prefill-100,prefill-8192,$DECODE,prefill-32768,pause-30000,prefix-30000
}
part_prefix() { bench prefix $MODEL --device-memory 32GiB --kv-offloading-size 0 --no-rates --cases prefix-30000; }
part_hybrid() { bench hybrid standin:qwen3.5-35b-a3b --device-memory 32GiB --cases decode-1,prefill-8192,decode-256; }
part_resident() { bench resident $MODEL --cases prefill-8192,decode-1,decode-4,decode-16; }
part_threads() {
    for threads in 0 2 4; do
        bench threads-$threads $MODEL:8 --pool-memory 4770MiB --max-num-batched-tokens 16384 --no-rates \
            --cpu-threads $threads --cases prefill-100,prefill-8192,$DECODE || return
    done
}
part_sharing() { "$PYTHON" -m benchmarks.sharing $MODEL --device-memory 32GiB --rounds 8; }
part_quantised() {
    local cases=decode-1,decode-16,prefill-8192
    bench 122b-32 standin:qwen3.5-122b-a10b-int4 --device-memory 32GiB --cases $cases &&
        bench 122b-24 standin:qwen3.5-122b-a10b-int4 --device-memory 24GiB --cases $cases &&
        bench 30b-16 $MODEL-int8 --device-memory 16GiB --cases $cases &&
        bench oss-24 standin:gpt-oss-120b --device-memory 24GiB --cases $cases &&
        bench oss-16 standin:gpt-oss-120b --device-memory 16GiB --host-memory 56GiB --no-rates \
            --decode-steps 32 --cases decode-1
}

parts=("$@")
[[ $# -gt 0 ]] || parts=(tests ranks sanitize soak kernel headline bus cpu prefix hybrid resident threads sharing quantised)
status=0
for part in "${parts[@]}"; do
    if ! declare -F "part_$part" >/dev/null; then
        echo "There is no part '$part': choose from $(compgen -A function part_ | sed 's/part_//' | xargs)" >&2
        exit 2
    fi
    "part_$part" 2>&1 | tee "$RESULTS/$part.log" || status=1
done
exit $status
