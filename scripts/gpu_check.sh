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

bench() { "$PYTHON" -m rimuru bench "${@:2}" --no-speculation --output "$RESULTS/$1.json"; }

# The 4-bit cases on less of a machine, each after the planner's figures for it. Takes a name, a cap and flags.
smaller() {
    local model flags=(--device-memory "${@:2}")
    for model in qwen3-30b-a3b-q4_k_m qwen3.6-35b-a3b-nvfp4 gemma-4-26b-a4b-nvfp4; do
        "$PYTHON" -m rimuru plan standin:$model "${flags[@]}" --this-machine &&
            bench "$1-$model" standin:$model "${flags[@]}" --cases prefill-8192,decode-1,decode-16 || return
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
part_bus() { bench bus $MODEL --device-memory 32GiB --cpu-threads 0 --cases prefill-8192,$DECODE; }
part_headline() { bench headline $MODEL --device-memory 32GiB --cases tide,prefill-100,prefill-8192,$DECODE,agent,prefill-32768; }
part_cpu() {
    bench cpu $MODEL --device-memory 32GiB \
        --cases prefill-100,prefill-8192,$DECODE,pause-30000,prefix-30000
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
part_packing() {
    for packing in on off on off on off; do
        bench "packing-$packing-$SECONDS" $MODEL:12 --pool-memory 7GiB --max-num-batched-tokens 16384 --no-rates \
            --expert-packing $packing --cpu-threads 4 --cases prefill-100,prefill-8192,prefill-32768,$DECODE || return
    done
}
part_sharing() { "$PYTHON" -m benchmarks.sharing $MODEL --device-memory 32GiB --rounds 8; }
part_deepseek_v4() {
    bench v4-22 standin:deepseek-v4-flash:22 --device-memory 24GiB --cases decode-1,decode-16,prefill-8192 &&
        bench v4-11 standin:deepseek-v4-flash:11 --device-memory 24GiB --no-rates --cases decode-1,context-256000
}
part_latents() {
    local flags=(--device-memory 32GiB --cases decode-1,decode-16,prefill-8192)
    bench glm-4.7 standin:glm-4.7-flash "${flags[@]}" &&
        bench glm-5.3-20 standin:glm-5.3-flash-nvfp4:20 "${flags[@]}" &&
        bench v3-14 standin:deepseek-v3-nvfp4:14 "${flags[@]}"
}
part_nemotron() {
    local cases=decode-1,decode-16,prefill-8192 nano=standin:nemotron-3-nano-30b-a3b
    bench nano $nano --device-memory 32GiB --cases $cases &&
        bench nano-nvfp4 $nano-nvfp4 --device-memory 12GiB --cases $cases &&
        bench super standin:nemotron-3-super-120b-a12b-nvfp4 --device-memory 32GiB --cases $cases
}
# All 62 layers would need more than 128 GiB of RAM.
part_minimax() { bench minimax-48 standin:minimax-m2.7-nvfp4:48 --device-memory 32GiB --cases decode-1,decode-16,prefill-8192; }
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
    local flags=(--language-model-only --max-model-len 32768 --max-num-batched-tokens 4096)
    "$PYTHON" benchmarks/speculation.py standin:qwen3.5-35b-a3b-int4+mtp80,30 {80,30}:{1,16,256}:off,auto,1,3:1 \
        --device-memory 16GiB "${flags[@]}" &&
        "$PYTHON" benchmarks/speculation.py standin:qwen3.8-flash-next-nvfp4+mtp80 80:1:off,auto,1,3:1 \
            --device-memory 32GiB "${flags[@]}"
}
part_quantised() {
    local cases=decode-1,decode-16,prefill-8192
    bench 122b-32 standin:qwen3.5-122b-a10b-int4 --device-memory 32GiB --cases $cases &&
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
    tests ranks sanitize soak kernel headline bus cpu prefix hybrid resident threads packing sharing four_bits nvfp4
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
