# Four GPUs that each do both phases, contexts first, against three for contexts and one for generation.
policy: prefill-first
replicas: 4,1
context_replicas: 0,3
input_tokens: 1000-4000
output_tokens: 16-128
target_ttft_ms: 400
target_tpot_ms: 15
find_capacity: true
duration: 20
