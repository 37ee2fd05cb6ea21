# One tenant sends more than the engine can serve, and two send less than their share.
policy: fcfs,fair
max_batch_size: 32
tenants: 8,1,1
input_tokens: 256
output_tokens: 256
request_rate: 30
requests: 1200
