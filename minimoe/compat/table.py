"""What becomes of each of vLLM's common options. docs/vllm.md shows this table, and a test compares them."""

from typing import Any, NamedTuple


class Row(NamedTuple):
    names: str
    note: str
    harmless: Any = ()  # of a refused option: the values, or an object's keys, that ask for nothing


IDLE_OFFLINE = ("served_model_name", "disable_log_stats", "disable_log_requests")
HONOURED = (
    Row("tensor_parallel_size max_num_seqs max_num_batched_tokens", "As in vLLM"),
    Row("enable_prefix_caching", "As in vLLM"),
    Row("skip_tokenizer_init", "In Python only"),
    Row("gpu_memory_utilization", "On the CPU it only gives a note"),
    Row("max_model_len", "A number, `32k` (32,000), `32K` (32,768), or `auto` or -1 for what fits"),
    Row("dtype", "Every spelling. `float16` runs as `bfloat16`, with a warning; `float32` needs the CPU"),
    Row("kv_cache_dtype", "`auto` or `bfloat16`, and `fp8` or `fp8_e4m3`"),
    Row("seed", "Makes a run repeatable. Without it, runs differ"),
    Row("enforce_eager", "No CUDA graphs"),
    Row("speculative_config", "The methods `mtp` and `ngram`, with up to 7 drafts"),
    Row("logprobs_mode", "`raw_logprobs` or `processed_logprobs`"),
    Row("enable_return_routed_experts", "As in vLLM, for the layers that have experts"),
    Row("revision download_dir", "Which commit, branch or tag of a Hub model, and where it is cached"),
    Row("tokenizer tokenizer_revision", "Another folder or Hub name to take the tokenizer from"),
    Row("chat_template", "A Jinja file, or the template itself"),
    Row("default_chat_template_kwargs", "Variables of the template that a request does not set"),
    Row("hf_overrides rope_scaling rope_theta", "Laid over `config.json`, as for YaRN"),
    Row("generation_config override_generation_config", "Where the sampling defaults come from"),
    Row("quantization", "The checkpoint's own format is used. For one that is not quantised, it is refused"),
    Row(
        "host port api_key allowed_origins config shutdown_timeout disable_uvicorn_access_log", "For `serve`"
    ),
    Row(" ".join(IDLE_OFFLINE), "For `serve`. `LLM` takes them as not needed"),
)

NOT_NEEDED = (
    Row("trust_remote_code code_revision", "A checkpoint's code is never run"),
    Row(
        "enable_auto_tool_choice tool_call_parser enable_reasoning reasoning_parser "
        "chat_template_content_format",
        "Replies and templates are understood from the tokenizer",
    ),
    Row(
        "async_scheduling enable_chunked_prefill enable_prompt_tokens_details enable_request_id_headers "
        "enable_log_requests",
        "Always on",
    ),
    Row(
        "enable_expert_parallel enable_eplb eplb_config all2all_backend disable_custom_all_reduce",
        "`tensor_parallel_size` splits the experts too",
    ),
    Row("swap_space preemption_mode", "A preempted request is computed again"),
    Row("cpu_offload_gb", "Experts move to host memory by themselves when the weights do not fit"),
    Row("enable_sleep_mode", "An `LLM` can always sleep. A server has no route for it"),
    Row("guided_decoding_backend", "There is one back end"),
    Row(
        "language_model_only limit_mm_per_prompt mm_encoder_tp_mode mm_processor_cache_gb "
        "mm_processor_cache_type skip_mm_profiling mm_processor_kwargs media_io_kwargs "
        "allowed_local_media_path",
        "Only text is taken",
    ),
    Row("max_loras max_lora_rank max_cpu_loras", "They matter only with `enable_lora`"),
    Row(
        "compilation_config optimization_level performance_mode cudagraph_capture_sizes cuda_graph_sizes "
        "max_cudagraph_capture_size max_seq_len_to_capture attention_backend attention_config moe_backend "
        "kernel_config enable_flashinfer_autotune disable_cascade_attn block_size num_scheduler_steps "
        "long_prefill_token_threshold disable_hybrid_kv_cache_manager mamba_cache_mode "
        "prefix_caching_hash_algo stream_interval api_server_count safetensors_load_strategy "
        "model_loader_extra_config max_parallel_loading_workers use_tqdm_on_load",
        "They tune vLLM's insides",
    ),
    Row("uvicorn_log_level max_log_len disable_fastapi_docs", "No text is logged, and there is no /docs"),
)

REFUSED = (
    Row("pipeline_parallel_size decode_context_parallel_size", "Split with `tensor_parallel_size`", (1,)),
    Row("data_parallel_size", "Start a server for each copy, or split with `tensor_parallel_size`", (1,)),
    Row("nnodes", "Start the machines with torchrun", (1,)),
    Row("distributed_executor_backend", "Only rank 0 runs the program", ("mp", "ray", "uni")),
    Row("spec_method spec_model spec_tokens", "Use `speculative_config`"),
    Row("kv_cache_memory_bytes num_gpu_blocks_override", "Size the cache with `kv_cache_tokens`"),
    Row("kv_offloading_size", "The KV cache stays on the device", (0,)),
    Row("kv_transfer_config", "The cache is not shared between servers"),
    Row("enable_lora lora_modules lora_request", "There is no LoRA: merge the adapter into the weights"),
    Row("runner task convert", "Models only generate", ("auto", "generate", "none")),
    Row("model_impl", "Only minimoe's own models run", ("auto", "vllm")),
    Row("load_format", "Weights are read from safetensors", ("auto", "hf", "safetensors", "fastsafetensors")),
    Row("config_format tokenizer_mode", "Only Hugging Face's files are read", ("auto", "hf", "slow")),
    Row("hf_token", "Set `HF_TOKEN`, or run `hf auth login`", (True,)),
    Row("max_logprobs", "The limit is 128", range(129)),
    Row("structured_outputs_config", "Masks follow the schema alone", ("backend", "reasoning_parser")),
    Row("logits_processors", "Use `logit_bias`, `bad_words` or `structured_outputs`"),
    Row("tokenization_kwargs", "Set `truncate_prompt_tokens` in `SamplingParams`"),
    Row("scheduling_policy priority", "Requests have no priorities", ("fcfs",)),
    Row("disable_sliding_window", "It would change the answer"),
    Row("enable_prompt_embeds", "A prompt is text or token ids"),
    Row("ssl_keyfile ssl_certfile ssl_ca_certs uds root_path middleware", "Put a proxy in front for that"),
    Row("allow_credentials", "The API key goes in a header, which needs no cookies"),
    Row("allowed_methods allowed_headers", "An allowed origin may use all of them", (["*"],)),
    Row("response_role", "Replies come from `assistant`", ("assistant",)),
    Row("return_tokens_as_token_ids", "Send it in the request"),
    Row("otlp_traces_endpoint", "There is no tracing"),
)


def by_name(rows: tuple[Row, ...]) -> dict[str, Row]:
    return {name: row for row in rows for name in row.names.split()}
