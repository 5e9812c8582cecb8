#!/usr/bin/env bash
# Runs the GPU tests and the benchmarks of docs/performance.md. It needs no network and installs nothing.
# Usage: scripts/gpu_check.sh [PART...]. Results go to $RESULTS; wheels in $WHEELS are put on the path.
# The part `pairs` runs only by name, against the checkout in $BASELINE.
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

bench() { "$PYTHON" -m rimuru bench "${@:2}" --no-speculation --output "$RESULTS/$1.json"; }

# Takes a stand-in and a cap.
up_to_16() {
    bench "${1/:/-}" "standin:$1" --device-memory "$2" --max-num-seqs 16 --max-num-batched-tokens 8192 \
        --kv-offloading-size 0 --cases decode-1,decode-16,prefill-8192
}

# The 4-bit cases on less of a machine, each after the planner's figures for it. Takes a name, a cap and flags.
smaller() {
    local model flags=(--kv-offloading-size 0 --device-memory "${@:2}")
    for model in qwen3-30b-a3b-q4_k_m qwen3.6-35b-a3b-nvfp4 gemma-4-26b-a4b-nvfp4; do
        "$PYTHON" -m rimuru plan standin:$model "${flags[@]}" --this-machine &&
            bench "$1-$model" standin:$model "${flags[@]}" --max-num-seqs 16 --decode-steps 256 \
                --cases prefill-8192,decode-1,decode-16 || return
    done
}

part_tests() {
    RIMURU_TEST_WHOLE=1 "$PYTHON" -m pytest -q -m 'not real_model' \
        tests/{kernels,experts,layers,engine,checkpoint,bench,distributed,doctor}
}
part_ranks() { "$PYTHON" benchmarks/rank_slice.py --output "$RESULTS/slice.json"; }
part_sanitize() { scripts/sanitize.sh; }
part_soak() { "$PYTHON" -m benchmarks.soak --seconds 300 --output "$RESULTS/soak.json"; }
part_kernel() { for kind in moe quantised packed; do "$PYTHON" benchmarks/${kind}_kernel.py || return; done; }
part_bus() { bench bus $MODEL --device-memory 32GiB --cpu-threads 0 --cases prefill-8192,decode-1,decode-4,decode-16; }
part_headline() {
    bench headline $MODEL --device-memory 32GiB \
        --cases tide,prefill-100,prefill-8192,$DECODE,agent,prefill-32768,pause-30000,prefix-30000
}
part_hybrid() { bench hybrid standin:qwen3.5-35b-a3b --device-memory 32GiB --cases decode-1,prefill-8192,decode-256; }
part_resident() { bench resident $MODEL --cases prefill-8192,decode-1,decode-4,decode-16; }
part_pairs() {
    # With fewer than its own 47 steps, one of decode-256's requests can end before the last begins.
    local status=0 long=prefill-100,prefill-8192,prefill-32768,$DECODE short=decode-1,decode-16,prefill-8192
    pair() { # a model, its pool in MiB, a pass's tokens, its decode steps, the most requests, cases and flags
        "$PYTHON" -m benchmarks.pairs "${BASELINE:?name the checkout to compare with}" "$1" --pool-memory "$2MiB" \
            --max-num-batched-tokens "$3" --decode-steps "$4" --max-num-seqs "$5" --kv-offloading-size 0 \
            --cases "${@:6}" || status=1
    }
    pair $MODEL:12 7168 16384 47 256 $long,pause-30000
    pair $MODEL:12 7168 16384 47 256 $long --cpu-threads 4
    pair $MODEL:12 7168 16384 47 256 $long --cpu-threads 0
    pair $MODEL:12 7168 16384 47 256 prefix-30000,tide --kv-offloading-size 1
    pair $MODEL:12 16384 16384 96 16 $short,decode-4 --memory-policy resident
    pair $MODEL-q4_k_m:12 2490 8192 96 16 $short,decode-4
    pair $MODEL-int8:12 3120 8192 96 16 $short
    pair standin:qwen3.6-35b-a3b-nvfp4:10 2210 8192 96 16 $short
    pair standin:qwen3.5-35b-a3b:10 6660 16384 47 256 decode-1,prefill-8192,decode-256
    pair standin:qwen3.5-122b-a10b-int4:12 2970 8192 96 16 $short
    pair standin:gpt-oss-120b:9 4920 16384 96 16 $short
    return $status
}
part_sharing() { "$PYTHON" -m benchmarks.sharing $MODEL --device-memory 32GiB --rounds 8; }
part_deepseek_v4() {
    bench v4-22 standin:deepseek-v4-flash:22 --device-memory 24GiB --cases decode-1,decode-16,prefill-8192 &&
        bench v4-11 standin:deepseek-v4-flash:11 --device-memory 24GiB --no-rates --cases decode-1,context-256000
}
part_latents() {
    bench glm-4.7 standin:glm-4.7-flash --device-memory 32GiB --cases decode-1,decode-16,prefill-8192 &&
        up_to_16 glm-5.3-flash-nvfp4:12 24GiB && up_to_16 deepseek-v3-nvfp4:8 24GiB
}
part_nemotron() { up_to_16 nemotron-3-nano-30b-a3b-nvfp4 12GiB && up_to_16 nemotron-3-super-120b-a12b-nvfp4:22 12GiB; }
part_minimax() { up_to_16 minimax-m2.7-nvfp4:16 16GiB; }
part_disk() (
    folder=$(mktemp -d -p "$RESULTS") || exit # it takes 35 GiB of the disk that is measured
    trap 'rm -r "$folder"' EXIT
    flags=("$folder/standin.gguf" --device-memory 8GiB --steps 256)
    "$PYTHON" -m benchmarks.write_standin $MODEL-q4_k_m "${flags[0]}" || exit
    "$PYTHON" -m benchmarks.disk_tier "${flags[@]}"
    in_place=$?
    "$PYTHON" -m benchmarks.disk_tier "${flags[@]}" --repack-dir "$folder/repacked" && exit $in_place
)
part_six_threads() { smaller six-threads 12GiB --cpu-threads 6; }
part_avx2() { RIMURU_INSTRUCTION_SET=avx2 smaller avx2 12GiB; }
part_small_card() { smaller small-card 8GiB; }
part_four_bits() {
    bench q4_k_m $MODEL-q4_k_m --device-memory 12GiB --cases prefill-8192,decode-1,decode-4,decode-16 &&
        bench 35b-nvfp4 standin:qwen3.6-35b-a3b-nvfp4 --device-memory 12GiB --cases prefill-8192,decode-1,decode-16
}
part_nvfp4() {
    local cases=prefill-8192,decode-1,decode-16 flash=standin:qwen3.8-flash-next-nvfp4
    bench gemma standin:gemma-4-26b-a4b-nvfp4 --device-memory 12GiB --cases $cases &&
        bench flash-32 $flash --device-memory 32GiB --cases $cases,context-128000 &&
        bench flash-16 $flash --device-memory 16GiB --host-memory 64GiB --no-rates --decode-steps 8 --cases decode-1
}
part_images() { "$PYTHON" -m benchmarks.images standin:qwen3.5-35b-a3b --device-memory 32GiB --pairs 3; }
part_speculation() {
    # Prefixes that earlier rows leave would take the experts' room.
    local flags=(--language-model-only --max-model-len 32768 --max-num-batched-tokens 4096 --no-enable-prefix-caching)
    local small=standin:qwen3.5-35b-a3b-int4+mtp80,30 flash=standin:qwen3.8-flash-next-nvfp4+mtp80
    rows() { "$PYTHON" benchmarks/speculation.py "$@" "${flags[@]}" --kv-offloading-size 0; }
    rows $small {80,30}:{1,16,256}:auto,off,auto,1,3,auto:1 --device-memory 16GiB &&
        rows $small {80,30}:{1,16,256}:off,off:1 --device-memory 16GiB --no-speculation &&
        rows $flash 80:{1,16}:auto,off,auto,3,auto:1 --device-memory 32GiB --max-num-seqs 16
}
part_quantised() {
    local cases=decode-1,decode-16,prefill-8192
    bench 122b-24 standin:qwen3.5-122b-a10b-int4 --device-memory 24GiB --cases $cases &&
        bench 122b-24-dense standin:qwen3.5-122b-a10b-int4 --device-memory 24GiB --dense-quantization int8 \
            --cases $cases &&
        bench 30b-16 $MODEL-int8 --device-memory 16GiB --cases $cases &&
        bench oss-24 standin:gpt-oss-120b --device-memory 24GiB --cases $cases &&
        bench oss-16 standin:gpt-oss-120b --device-memory 16GiB --host-memory 56GiB --no-rates \
            --decode-steps 32 --cases decode-1
}

parts=("$@")
[[ $# -gt 0 ]] || parts=(
    tests ranks sanitize soak kernel headline bus hybrid resident sharing four_bits nvfp4
    quantised deepseek_v4 latents nemotron minimax images speculation disk six_threads avx2 small_card
)
status=0
for part in "${parts[@]}"; do
    if ! declare -F "part_$part" >/dev/null; then
        echo "There is no part '$part': choose from $(compgen -A function part_ | sed 's/part_//' | xargs)" >&2
        exit 2
    fi
    "part_$part" 2>&1 | tee "$RESULTS/$part.log" || status=1
done
exit $status
