"""What the hooks read of vLLM besides their hook points, by the module or class that has it."""

_COMMUNICATORS = "distributed.device_communicators"
_GRAPH_WRAPPER = "_all_instances clear_graphs graph_pool"
ATTRIBUTES = {
    "vllm.envs": "VLLM_BATCH_INVARIANT VLLM_USE_BREAKABLE_CUDAGRAPH "
    "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS VLLM_GPU_SYNC_CHECK",
    "vllm.distributed.parallel_state": "_groups get_world_group get_tp_group get_dcp_group "
    "get_pcp_group get_pp_group",
    "vllm.distributed.parallel_state:GraphCaptureContext": "stream",
    "vllm.distributed.parallel_state:GroupCoordinator": "cpu_group device_group ranks "
    "world_size device_communicator is_last_rank unique_name all_reduce",
    f"vllm.{_COMMUNICATORS}.cuda_communicator:CudaCommunicator": "pynccl_comm all2all_manager "
    "ca_comm",
    f"vllm.{_COMMUNICATORS}.base_device_communicator:DeviceCommunicatorBase": "ranks",
    f"vllm.{_COMMUNICATORS}.pynccl:PyNcclCommunicator": "available",
    f"vllm.{_COMMUNICATORS}.custom_all_reduce:CustomAllreduce": "disabled",
    f"vllm.{_COMMUNICATORS}.flashinfer_all_reduce": "_fi_ar_workspace _fi_ar_quant_workspace",
    "vllm.config.parallel:ParallelConfig": "data_parallel_size enable_elastic_ep use_ubatching "
    "data_parallel_index "
    "distributed_executor_backend decode_context_parallel_size pipeline_parallel_size "
    "prefill_context_parallel_size enable_eplb",
    "vllm.config.vllm:VllmConfig": "kv_transfer_config offload_config cache_config lora_config "
    "quant_config",
    "vllm.config.offload:OffloadConfig": "prefetch",
    "vllm.config.offload:PrefetchOffloadConfig": "offload_group_size",
    "vllm.config.cache:CacheConfig": "kv_sharing_fast_prefill",
    "vllm.config.compilation:CompilationConfig": "mode pass_config static_forward_context "
    "cudagraph_mm_encoder cudagraph_mode backend inductor_compile_config compile_ranges_endpoints",
    "vllm.compilation.passes.pass_manager:PostGradPassManager": "passes",
    "vllm.compilation.passes.fusion.allreduce_rms_fusion": "AllReduceFusionPass",
    "vllm.compilation.passes.inductor_pass:InductorPass": "hash_source",
    "vllm.ir.ops": "rms_norm fused_add_rms_norm",
    "vllm.model_executor.layers.layernorm:RMSNorm": "variance_epsilon variance_size_override",
    "vllm.model_executor.layers.fused_allreduce_gemma_rms_norm": "_can_use_flashinfer",
    "vllm.config.compilation:PassConfig": "fuse_allreduce_rms",
    "vllm.config.device:DeviceConfig": "device_type",
    "vllm.config.model:ModelConfig": "enable_sleep_mode get_hidden_size",
    "vllm.config.scheduler:SchedulerConfig": "max_num_seqs",
    "vllm.config.speculative:SpeculativeConfig": "num_speculative_tokens",
    "vllm.forward_context": "set_forward_context get_forward_context override_forward_context "
    "CUDAGraphMode",
    "vllm.forward_context:ForwardContext": "cudagraph_runtime_mode batch_descriptor",
    "vllm.forward_context:BatchDescriptor": "num_tokens num_active_loras",
    "vllm.v1.worker.worker_base:WorkerWrapperBase": "vllm_config worker",
    "vllm.v1.worker.gpu_worker:Worker": "device model_runner vllm_config",
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner": "speculator model_state req_states "
    "block_tables get_model lora_config list_loras maybe_remove_all_loras model model_config "
    "vllm_config cudagraph_manager supports_mm_inputs attn_groups",
    "vllm.v1.worker.utils:AttentionGroup": "metadata_builders",
    "vllm.v1.attention.backends.flashinfer:FlashInferMetadataBuilder": "enable_cuda_graph",
    "vllm.v1.worker.gpu.attn_utils": "build_slot_mappings_by_layer",
    "vllm.v1.worker.gpu.input_batch:InputBatch": "num_reqs num_tokens num_tokens_after_padding "
    "input_ids positions is_padding num_computed_tokens_np seq_lens_cpu_upper_bound "
    "is_prefilling_np",
    "vllm.v1.worker.gpu.input_batch:InputBuffers": "input_ids positions seq_lens",
    "vllm.v1.worker.gpu.model_states.default:DefaultModelState": "dummy_inputs_embeds",
    "vllm.v1.worker.gpu.states:RequestState": "req_id_to_index",
    "vllm.v1.worker.gpu.block_table:BlockTables": "block_tables input_block_tables",
    "vllm.v1.worker.gpu.buffer_utils:StagedWriteTensor": "gpu",
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner": "requests input_batch "
    "cudagraph_dispatcher encoder_cudagraph_manager",
    "vllm.v1.cudagraph_dispatcher:CudagraphDispatcher": "keys_initialized",
    "vllm.v1.worker.encoder_cudagraph:EncoderCudaGraphManager": "clear",
    "vllm.v1.engine.core:EngineCore": "vllm_config model_executor",
    "vllm.v1.core.sched.output:SchedulerOutput": "total_num_scheduled_tokens finished_req_ids "
    "preempted_req_ids",
    "vllm.platforms.interface:Platform": "_global_graph_pool",
    "vllm.compilation.caching:VllmSerializableFunction": "example_inputs",
    "vllm.compilation.wrapper": "TorchCompileWithNoGuardsWrapper",
    "vllm.compilation.cuda_graph:CUDAGraphWrapper": f"{_GRAPH_WRAPPER} concrete_cudagraph_entries",
    "vllm.compilation.breakable_cudagraph:BreakableCUDAGraphWrapper": f"{_GRAPH_WRAPPER} entries",
    "vllm.v1.worker.gpu.cudagraph_utils:ModelCudaGraphManager": "hidden_states aux_hidden_states",
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager": "use_breakable_cg graphs pool "
    "_graphs_captured _capture_descs",
    "vllm.v1.worker.gpu.cudagraph_utils:BatchExecutionDescriptor": "cg_mode num_tokens "
    "num_active_loras uniform_token_count",
    "vllm.v1.worker.gpu.spec_decode.eagle.speculator:EagleSpeculator": (
        "prefill_cudagraph_manager decode_cudagraph_manager input_buffers hidden_states "
        "draft_tokens current_draft_step vocab_size draft_logits"
    ),
    "vllm.v1.worker.gpu.spec_decode.mtp.speculator": "MTPSpeculator",
    "vllm.model_executor.layers.attention.attention": "Attention AttentionLayerBase",
    "vllm.model_executor.layers.attention.mla_attention:MLAAttention": "impl num_heads "
    "head_size kv_lora_rank v_head_dim dcp_manager",
    "vllm.model_executor.layers.attention.mla_attention:MLADCPManager": "combine query_gather "
    "_gather_query",
}
