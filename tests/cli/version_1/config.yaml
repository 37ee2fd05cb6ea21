version: '1'
dtype: float32
kv_cache_tokens: 512
target_ttft_ms: 200.0
policy: prefill-first
max_num_tokens: 128
max_batch_size: 4
chunking: equal
