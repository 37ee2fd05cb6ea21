# Long answers are paused for new requests, against running each to its end. No policy is told an answer's length.
policy: fcfs,mlfq
max_batch_size: 8
input_tokens: log:16-1024
output_tokens: log:4-1024
max_tokens: 1024
target_ttft_ms: 200
target_tpot_ms: 25
find_capacity: true
requests: 500
