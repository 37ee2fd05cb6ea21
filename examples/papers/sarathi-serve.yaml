# Contexts in chunks beside generation, against contexts that stop it. Read the rows "gap p99" and "TTFT p50".
policy: prefill-first,stall-free
input_tokens: log:256-16384
output_tokens: 50-500
target_tpot_ms: 50
request_rate: 2,2.5,3,4,5,6
requests: 300
