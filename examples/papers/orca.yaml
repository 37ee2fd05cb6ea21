# Requests join and leave the batch at every step, against batches that run to their end. The lengths are the paper's.
policy: static-batch,guaranteed-no-evict
chunking: off
max_batch_size: 64
input_tokens: 32-512
output_tokens: 1-128
target_ttft_ms: 1000
target_tpot_ms: 25
find_capacity: true
duration: 50
