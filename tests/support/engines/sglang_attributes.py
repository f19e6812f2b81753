"""What the hooks read of SGLang besides their hook points, by the module or class that has it."""

_SRT, _EXECUTOR = "sglang.srt", "sglang.srt.model_executor"
_COMMUNICATORS = "distributed.device_communicators"
ATTRIBUTES = {
    f"{_SRT}.environ:Envs": "SGLANG_MEMORY_SAVER_CUDA_GRAPH",
    f"{_SRT}.runtime_context": "get_parallel",
    f"{_EXECUTOR}.forward_batch_info:ForwardMode": "is_cuda_graph",
    f"{_SRT}.distributed.parallel_state": "_groups get_tp_group get_attn_tp_group "
    "get_dcp_group get_pp_group",
    f"{_SRT}.distributed.parallel_state:GroupCoordinator": "cpu_group device_group ranks "
    "world_size pynccl_comm ca_comm is_first_rank",
    f"{_SRT}.{_COMMUNICATORS}.pynccl:PyNcclCommunicator": "available comm device nccl",
    f"{_SRT}.{_COMMUNICATORS}.pynccl_wrapper:NCCLLibrary": "lib NCCL_CHECK",
    f"{_SRT}.{_COMMUNICATORS}.custom_all_reduce:CustomAllreduce": "disabled",
    f"{_SRT}.{_COMMUNICATORS}.custom_all_reduce_v2:CustomAllReduceV2": "disabled",
    f"{_SRT}.layers.layernorm:RMSNorm": "variance_epsilon variance_size_override",
    f"{_SRT}.layers.layer_boundary.output:UnreducedOutput": "partial group",
    f"{_SRT}.managers.scheduler:Scheduler": "server_args tp_worker last_batch",
    f"{_SRT}.managers.schedule_batch:ScheduleBatch": "forward_mode global_num_tokens "
    "spec_algorithm batch_size extend_num_tokens",
    f"{_EXECUTOR}.input_buffers": "_forward_input_buffer_pool",
    f"{_EXECUTOR}.cuda_graph_config": "check_cuda_graph_backend Phase",
    f"{_EXECUTOR}.runner_utils.pool": "set_global_graph_memory_pool",
    f"{_SRT}.managers.tp_worker:TpModelWorker": "model_runner",
    f"{_SRT}.configs.model_config:ModelConfig": "get_num_attention_heads attention_arch "
    "kv_lora_rank qk_rope_head_dim head_dim v_head_dim vocab_size hidden_size quantization "
    "is_generation is_encoder_decoder use_ngram_embedding",
    f"{_EXECUTOR}.model_runner:ModelRunner": "device dtype gpu_id model_config is_draft_worker "
    "decode_cuda_graph_runner prefill_cuda_graph_runner eager_runner graph_memory_usage model "
    "token_to_kv_pool req_to_token_pool kv_cache_dtype device_timer _prepare_eager_forward_batch",
    f"{_EXECUTOR}.forward_batch_info:ForwardBatch": "forward_mode batch_size input_ids spec_info "
    "global_num_tokens_cpu return_logprob is_prefill_only contains_mm_inputs "
    "forward_metadata_ready",
    f"{_EXECUTOR}.runner.eager_runner:EagerRunner": "execute model_runner",
    f"{_SRT}.layers.logits_processor:LogitsProcessorOutput": "next_token_logits",
    f"{_EXECUTOR}.runner.shape_key:ShapeKey": "size",
    f"{_EXECUTOR}.runner.decode_cuda_graph_runner:DecodeCudaGraphRunner": "model_runner "
    "backend attn_backend stream can_run_graph capture_bs device_module captured_req_width",
    f"{_EXECUTOR}.runner.prefill_cuda_graph_runner:PrefillCudaGraphRunner": "model_runner "
    "backend can_run_graph capture_num_tokens stream device_module",
    f"{_EXECUTOR}.runner_backend.full_cuda_graph_backend:FullCudaGraphBackend": "cleanup _graphs "
    "_outputs _pool",
    f"{_EXECUTOR}.runner_backend.breakable_cuda_graph_backend:BreakableCudaGraphBackend": "_graphs "
    "_outputs _pool _shared_output_buffer _alloc_full_buffer",
    f"{_EXECUTOR}.runner_backend.cuda_graph_dedup_mixin:DedupedCudaGraph": "original_graph",
}
