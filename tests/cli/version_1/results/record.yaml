version: 1
title: 6 requests on profile (fitted)
time: '2027-01-02T12:31:22+00:00'
inflight: 0.1.0
hardware:
  cpu: AMD EPYC
  cores: 2
  memory_gib: 23.5
  gpus: []
  system: Linux x86_64, Python 3.11.7
workload: steps.jsonl
profile:
  name: profile
  source: fitted
  costs:
    step: 0.008359723464638964
    weights: 0.0009489265117529965
    token: 0.00047446325587649827
    generating: 0.0
    generation_read: 0.0
    shared_read: 0.0
    context: 0.0
    context_pair: 1.1744644313806612e-06
    request: 0.00020494599999998364
  limits:
    max_num_tokens: 32
    max_batch_size: 2
    max_seq_len: 1024
    block_size: 16
    kv_cache_tokens: 1024
results:
- label: prefill-first
  requests: 6
  completed: 6
  failures: {}
  seconds: 0.34137204100000007
  requests_per_s: 17.576131842619176
  input_tokens_per_s: 618.0939697987743
  output_tokens_per_s: 76.1632379846831
  goodput_per_s: 17.576131842619176
  within_targets: 1.0
  mean_input_tokens: 35.166666666666664
  mean_output_tokens: 4.333333333333333
  cached_share: 0.4549763033175355
  ttft_ms:
    mean: 31.8334606666667
    p50: 29.758596499999904
    p90: 54.78189800000011
    p99: 54.95794880000007
    max: 54.977510000000066
  tpot_ms:
    mean: 13.202821980000005
    p50: 13.647462600000006
    p90: 17.113389880000014
    p99: 18.613293808000037
    max: 18.77994980000004
  gap_ms:
    mean: 13.893327600000006
    p50: 9.783113000000121
    p90: 29.1048599999999
    p99: 34.24081809000003
    max: 35.44554900000008
  latency_ms:
    mean: 78.14455266666671
    p50: 88.37586099999994
    p90: 125.78925950000009
    p99: 128.45835395
    max: 128.75492
  latency_per_token_ms:
    mean: 16.510148872222253
    p50: 16.567301116666673
    p90: 22.072747666666665
    p99: 22.62498256666666
    max: 22.686341999999993
  mean_wait_ms:
    policy: 13.700716666666667
    token_budget: 10.573133333333333
  mean_split_ms:
    client: 0.0
    context: 21.055366666666664
    generation: 32.61036666666667
    transit: 0.2049693333333913
    policy: 13.700716666666667
    token_budget: 10.573133333333333
  steps: 14
  pauses: 0
  diagnosis:
  - 'The mean latency of 78.1 ms is 24.3 ms in the queue (31%) and 53.7 ms of compute (69%): context 21.1 ms, generation 32.6
    ms, waiting for policy 13.7 ms, waiting for token_budget 10.6 ms.'
  - 'The limit that binds is policy: requests waited while the policy held them back. Try another --policy, or a higher --target-tpot-ms.'
  - Next the device's speed would bind, with 4 open. The next budget is max_batch_size = 4 (--max-batch-size), at about 4
    running at once.
  - '6 requests are too few samples for the percentiles marked *: P50 needs 10, P90 needs 50, P99 needs 500.'
  engine:
    max_num_tokens: 128
    max_batch_size: 4
    max_seq_len: 512
    block_size: 16
    kv_cache_tokens: 512
    policy: prefill-first
