"""What becomes of each flag of vLLM 0.36 that is not Rimuru's own, and of older ones and llama.cpp's."""

from typing import NamedTuple


class Foreign(NamedTuple):
    """`flags` lists each with its spellings, as in `--long/-short=`.

    `=` marks a flag that takes a value, and `+` one that takes several. A switch also has a `--no-` form.
    """

    flags: str
    reason: str
    harmless: str = ""  # of a refused flag: values, or keys of its JSON, that ask for what happens anyway
    remedy: str = "drop it"


IGNORED = (
    Foreign(
        """--enable-auto-tool-choice --tool-call-parser= --tool-parser-plugin= --reasoning-parser=
        --reasoning-parser-plugin= --reasoning-config= --enable-reasoning --jinja""",
        "tool calls and reasoning are detected from the chat template",
    ),
    Foreign("--exclude-tools-when-tool-choice-none", "tools then stay in the prompt, and cannot be called"),
    Foreign(
        """--pipeline-parallel-size/-pp= --data-parallel-size/-dp= --data-parallel-size-local/-dpl=
        --data-parallel-address/-dpa= --data-parallel-rpc-port/-dpp= --data-parallel-backend/-dpb=
        --data-parallel-coordinator-startup-timeout-seconds= --data-parallel-supervisor-port=
        --dp-supervisor-probe-interval-s= --dp-supervisor-probe-timeout-s= --dp-sync-interval=
        --dp-supervisor-probe-failure-threshold= --disable-nccl-for-dp-synchronization --enable-hc-sp
        --decode-context-parallel-size/-dcp= --prefill-context-parallel-size/-pcp= --dcp-comm-backend=
        --dcp-q-replicate --dcp-kv-cache-interleave-size= --cp-kv-cache-interleave-size= --enable-eplb
        --enable-expert-parallel/-ep --enable-ep-weight-filter --enable-elastic-ep --elastic-ep-max-dp-size=
        --eplb-config= --expert-placement-strategy= --all2all-backend= --all2all-timeout-seconds=
        --enable-dbo --dbo-decode-token-threshold= --dbo-prefill-token-threshold= --dbo-schedule=
        --ubatch-size= --pp-microbatch-min-tokens= --enable-batch-sharded-sampling --master-addr=
        --master-port= --distributed-executor-backend= --distributed-timeout-seconds=
        --cpu-distributed-timeout-seconds= --disable-custom-all-reduce --enable-fault-tolerance
        --fault-tolerance-config=""",
        "--tensor-parallel-size is the one way in which Rimuru spreads a model",
    ),
    Foreign(
        """--cpu-offload-gb= --cpu-offload-params+ --offload-backend= --offload-group-size= --offload-params+
        --offload-num-in-group= --offload-prefetch-step= --kv-cache-memory-bytes= --block-size= --watermark=
        --num-gpu-blocks-override= --enable-extensible-kv-cache --disable-hybrid-kv-cache-manager
        --enable-cumem-allocator --n-gpu-layers/--gpu-layers/-ngl= --cpu-moe/-cmoe --n-cpu-moe/-ncmoe=
        --override-tensor/-ot= --moe-cache-mib= --moe-cache-cpu-share= --load-mode/-lm= --mmap --mlock""",
        "experts and requests share one pool, which --device-memory bounds",
    ),
    Foreign("--swap-space= --kv-offloading-backend=", "--kv-offloading-size sets the host RAM for requests"),
    Foreign(
        """--enable-chunked-prefill --async-scheduling --async-scheduling-depth= --num-scheduler-steps=
        --max-num-scheduled-tokens= --max-num-active-seqs= --max-num-queued-tokens= --scheduler-cls=
        --max-num-inflight-kv-loads= --max-async-kv-loads-per-step= --long-prefill-token-threshold=
        --long-prefill-token-threshold-adaptive --scheduler-reserve-full-isl --prefill-schedule-interval=
        --enable-prefill-hold --prefill-hold-ttft-weight= --prefill-hold-max-wait=
        --cache-aware-admission-window= --cache-aware-admission-threshold=""",
        "steps are planned ahead, with prompts in chunks, within --max-num-seqs and --max-num-batched-tokens",
    ),
    Foreign(
        """--attention-backend= --attention-config/-ac= --moe-backend= --linear-backend= --kernel-config=
        --sparse-indexer-topk-backend= --gdn-prefill-backend= --kda-prefill-backend= --kda-decode-backend=
        --compilation-config/-cc= --optimization-level/-O= --performance-mode= --ir-op-priority= --monokernel
        --enable-flashinfer-autotune --cudagraph-capture-sizes+ --flash-attn/-fa=
        --max-cudagraph-capture-size= --cuda-graph-sizes+ --max-seq-len-to-capture= --mamba-backend=
        --mamba-prefill-backend= --mamba-ssu-algorithm= --mamba-cache-mode= --mamba-cache-dtype=
        --mamba-ssm-cache-dtype= --mamba-block-size= --mamba-cache-philox-rounds=
        --enable-mamba-cache-stochastic-rounding --enable-mamba-shared-prefix-checkpoint --use-replayssm
        --replayssm-buffer-len= --prefix-match-unit= --prefix-caching-hash-algo=
        --prefix-cache-retention-interval= --kv-sharing-fast-prefill --swa-bounded-replay
        --guided-decoding-backend= --use-fp64-gumbel --model-impl= --engram-config= --additional-config=
        --numa-bind --numa-bind-nodes+ --numa-bind-cpus+""",
        "the engine has one way of doing this",
    ),
    Foreign(
        """--safetensors-load-strategy= --safetensors-prefetch-num-threads= --ignore-patterns+
        --safetensors-prefetch-block-size= --shuffle-safetensors-files --model-loader-extra-config=
        --max-parallel-loading-workers= --use-tqdm-on-load --release-weight-page-cache --pt-load-map-location=
        --allow-deprecated-quantization --model-share-config=""",
        "the loader has one way of reading weights",
    ),
    Foreign("--per-request-spec-decode-metrics=", "/metrics counts the drafts of all requests together"),
    Foreign("--trust-remote-code --code-revision=", "a checkpoint's code is never run"),
    Foreign(
        """--media-io-kwargs= --mm-processor-cache-gb= --mm-processor-cache-type=
        --mm-processor-device= --mm-hasher-algorithm= --mm-shm-cache-max-object-size-mb= --mm-tensor-ipc=
        --mm-shm-cache-buffer-name= --mm-encoder-tp-mode= --mm-encoder-attn-backend= --mm-encoder-attn-dtype=
        --mm-encoder-fp8-scale-path= --mm-encoder-fp8-scale-save-path= --mm-encoder-fp8-scale-save-margin=
        --mm-encoder-fp8-scale-save-every-wrap --mm-ipc-gpu-memory-gb= --mm-device-do-normalize
        --mm-tensor-refs-config= --enable-mm-embeds --interleave-mm-strings --skip-mm-profiling
        --video-pruning-rate= --video-pruning-method= --disable-chunked-mm-input --encoder-cache-size=
        --enable-shm-tensor-arena --trust-request-mm-kwargs --enable-flash-late-interaction""",
        "images have one way of being read, and video and audio are not",
    ),
    Foreign("--allowed-local-media-path=", "no local file is read for a client, so send data URLs"),
    Foreign(
        """--enable-prompt-tokens-details --enable-server-load-tracking --enable-tokenizer-info-endpoint
        --enable-request-id-headers""",
        "cached tokens, /load, /tokenizer_info and X-Request-Id are always there",
    ),
    Foreign(
        "--scheduling-policy=", "keys get fair shares, and a request's priority always acts within its key"
    ),
    Foreign(
        """--api-server-count/-asc= --renderer-num-workers= --stream-interval= --sse-keep-alive-interval=
        --h11-max-incomplete-event-size= --h11-max-header-count= --max-tokenize-tokens= --fingerprint-mode=
        --fingerprint-value= --disable-fastapi-docs --enable-offline-docs
        --endpoint-plugin-stop-timeout= --cohere-is-reasoning-model --cohere-format=""",
        "the HTTP server has no such setting",
    ),
    Foreign(
        """--disable-log-stats --max-log-len= --uvicorn-log-level= --log-level= --logging-config=
        --enable-log-outputs --enable-log-deltas --log-error-stack --disable-access-log-for-endpoints=
        --aggregate-engine-logging --enable-logging-iteration-details --otlp-traces-endpoint=
        --collect-detailed-traces+ --show-hidden-metrics-for-version= --kv-cache-metrics --cudagraph-metrics
        --kv-cache-metrics-sample= --custom-histogram-buckets= --enable-mfu-metrics --jit-monitor-mode=
        --jit-monitor-verbose --enable-per-request-metrics --enable-layerwise-nvtx-tracing --profiler-config=
        --ray-workers-use-nsight --watchdog-config= --fail-on-environ-validation""",
        "the log has one line for each request, without its text, and /metrics has the figures",
    ),
)

REFUSED = (
    Foreign("--tokenizer= --tokenizer-revision= --skip-tokenizer-init", "the model's own tokenizer is used"),
    Foreign("--tokenizer-mode=", "the model's own tokenizer is used", "auto hf slow"),
    Foreign(
        "--load-format=",
        "weights are read from safetensors or GGUF files",
        "auto safetensors gguf hf fastsafetensors instanttensor runai_streamer",
    ),
    Foreign("--config-format= --hf-config-path=", "the model is described by its config.json", "auto hf"),
    Foreign("--rope-scaling= --rope-theta= --disable-sliding-window", "--hf-overrides sets this"),
    Foreign(
        "--quantization-config= --kv-cache-dtype-skip-layers+",
        "--quantization and --kv-cache-dtype hold for all layers",
    ),
    Foreign("--device-ids=", "--device or CUDA_VISIBLE_DEVICES chooses the cards"),
    Foreign(
        """--enable-lora --lora-modules+ --max-loras= --max-lora-rank= --max-expert-lora-rank= --lora-dtype=
        --max-cpu-loras= --lora-split-k-reduction= --lora-target-modules+ --fully-sharded-loras
        --enable-tower-connector-lora --enable-lora-embedding-modules --default-mm-loras=
        --specialize-active-lora --enable-mixed-moe-lora-format --enable-moe-shared-loras
        --max-lora-cls-labels=""",
        "adapters must be merged first",
    ),
    Foreign(
        """--task= --runner= --convert= --pooler-config= --diffusion-config/-dc= --mm-encoder-only
        --enable-prompt-embeds --enable-return-routed-experts --return-sampling-mask --aux-output-config=""",
        "Rimuru only generates text",
        "auto generate none",
    ),
    Foreign(
        """--logits-processors+ --masked-token-ids+ --watermark-config= --enable-trace-replay
        --reasoning-effort-map= --enable-force-include-usage --return-tokens-as-token-ids""",
        "only requests steer their replies",
    ),
    Foreign("--tool-strict-level= --anthropic-disabled-thinking-effort=", "each request decides", "auto"),
    Foreign("--structured-outputs-config=", "each request decides", "backend reasoning_parser"),
    Foreign("--logprobs-mode=", "logprobs are the model's own", "raw_logprobs"),
    Foreign("--max-logprobs=", "a request may ask for up to 20", "20"),
    Foreign("--chat-template-content-format=", "templates get content as a string", "auto string"),
    Foreign("--response-role=", "replies are the assistant's", "assistant"),
    Foreign(
        """--worker-cls= --worker-extension-cls= --model-class-overrides= --io-processor-plugin=
        --tool-server= --trust-request-chat-template""",
        "the server runs no plugins, tools or templates of clients",
        "auto",
    ),
    Foreign(
        """--ssl-keyfile= --ssl-certfile= --ssl-ca-certs= --ssl-cert-reqs= --ssl-ciphers= --enable-ssl-refresh
        --middleware= --uds= --grpc --grpc-port=""",
        "the server speaks plain HTTP on a port, and leaves the rest to a reverse proxy",
    ),
    Foreign(
        """--sleep-mode-backend= --sleep-mode-offload-cudagraph --enable-nccl-comm-suspend
        --sleep-preserve-parameter-names+ --checkpoint-prepare-on-startup --weight-transfer-config=""",
        "sleep has one way of working, and there are no routes for new weights",
    ),
    Foreign(
        """--headless --headless-client-handshake-address= --kv-transfer-config= --kv-events-config=
        --ec-transfer-config= --ec-events-config= --ec-manager-config= --tokens-only --enable-scale-out
        --enable-prompt-token-ids --data-parallel-hybrid-lb/-dph --data-parallel-external-lb/-dpe
        --data-parallel-multi-port-external-lb/-dpm""",
        "a server works alone",
    ),
    Foreign("--nnodes=", "a server works alone", "1"),
    Foreign(
        "--node-rank/-r= --data-parallel-rank/-dpn= --data-parallel-start-rank/-dpr=",
        "a server works alone",
        "0",
    ),
    Foreign(
        "-n=",
        "it counts nodes in vLLM and tokens in llama.cpp",
        remedy="drop it, or give --override-generation-config.max_new_tokens",
    ),
    Foreign("--ctx-size/-c=", "it is llama.cpp's", remedy="give --max-model-len"),
    Foreign("--threads/-t=", "it is llama.cpp's", remedy="give --cpu-threads"),
    Foreign("--parallel/-np=", "it is llama.cpp's", remedy="give --max-num-seqs"),
    Foreign("--alias/-a=", "it is llama.cpp's", remedy="give --served-model-name"),
)
