# The default recipe: planes of 2 bits, the graded gate and the router, with no static pruning.
# A recipe of your own lists only the keys that differ from these.

seed: 0
keep: 1.0             # share of the FFN neurons that static pruning keeps
recovery_steps: 0     # Adam steps in which each pruned FFN learns from the source's
bits: 5               # stored for a weight, on average, from 4 to 6. Over 4, some inputs have a third plane
scales: int8          # the type of each group's scale; float16 takes twice the bytes
cache: int8           # the type of the KV cache, unless a command's --cache says otherwise; or fp16
max_cache_kl: 0.005   # with `cache: int8`, a model that it moves by more than this keeps FP16
max_prefill_kl: 0.005 # a GPU takes a prompt in INT8 in as many projections as cost this, up to 0.02. 0 is all FP16,
                      # in a vision encoder too
max_kl: null          # as --max-kl. With null, the default mode's KL may be 0.3, and tuning may not make dense worse

# The head scans the vocabulary in INT4, and scores the best token of each bucket again in INT8.
head:
  buckets: 4096
  rate: 0.4           # the least share of the scan that is read; 1 leaves the head without a gate
  reached_at: 0.45    # the share falls in a straight line from 1, in dense, to `rate` at this activation rate

calibration:
  window: 512         # tokens in a window
  windows: 20         # windows that the weights are fitted to
  held_out: 3         # further windows, on which each rung is measured
  gradient_windows: 5 # of the fitted windows, those that rank projections and neurons

pictures: 24          # for a vision-language model: chats about so many pictures join those windows

# The activation rates that get a threshold, beside 1.0 and those of the modes.
ladder: [0.85, 0.4]

router:
  kind: projected     # a rank-16 sketch of each key; or pooled, the small one: the mean of four keys
  length: 2048        # tokens of the text that it is distilled on; twice as many if a layer has no RoPE
  steps: 100          # Adam steps for each layer

# Small learned gates that replace a whole FFN block by its mean output, token by token.
bypass:
  use: never          # winning: on the rungs where it lowers the KL by 3%. always: on every rung but 1.0, which
                      # `skip` and a request policy's `skip_blocks` need
  steps: 200          # Adam steps for each gate
  shares: [0.01, 0.04] # of the blocks, to try on each rung. The best is kept
  keep: []            # blocks, from 0, that are never skipped
  skip: []            # and those skipped on every rung but 1.0

# A mode says how many bits of a weight a token reads, on average. Your recipe may give a `rate` instead, which is
# those as a share of `bits`. If the rung's measured KL is more than max_added_kl above the dense model's, the mode takes
# a higher rung. A mixture of experts loses less to the gate, and so reads the bits `with_experts`, unless your recipe
# sets that mode's bits or rate alone.
#
# A context within attention_budget is read whole (null: any is). In a longer one a head reads attention_coverage of its
# attention, which export raises until no fact is lost. Past 8,192 tokens, prefill reads prefill_coverage (0: every key),
# which export raises or drops in the same way. There the coverage also falls, as far as long_coverage (0: not at all),
# while it takes more than attention_share of the keys and no fact is lost.
# If your recipe sets a budget and no coverage, every head reads that budget, or your attention_share if that is more.
modes:
  conservative:
    bits_per_weight: 3.6
    max_added_kl: 0.03
    attention_budget: 4096
    attention_share: 0.5
    attention_coverage: 0.99
    long_coverage: 0.95
  adaptive:
    bits_per_weight: 3.1
    with_experts: 3.0
    max_added_kl: 0.1
    attention_budget: 2048
    attention_share: 0.25
    attention_coverage: 0.98
    long_coverage: 0.85
    prefill_coverage: 0.9
  aggressive:
    bits_per_weight: 2.5
    with_experts: 2.4
    max_added_kl: 0.3
    attention_budget: 1024
    attention_share: 0.125
    attention_coverage: 0.9
    long_coverage: 0.8
    prefill_coverage: 0.9

# For `tune` and `export --tune`. These replace the ladder and the modes' rates above.
tuning:
  tokens: null        # to train on, unless --tokens is given; null chooses by the model's size
  draft_vocabulary: 24576  # the commonest tokens, which the draft layer can predict; 0 trains no such layer
  ladder: [0.85, 0.4]
  modes:
    conservative: {bits_per_weight: 3.6, max_added_kl: 0.04}
    adaptive: {bits_per_weight: 3.1, with_experts: 3.0, max_added_kl: 0.11}
    aggressive: {bits_per_weight: 2.43, with_experts: 2.4, max_added_kl: 0.3}
