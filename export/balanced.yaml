# The default recipe: INT4, the dynamic gate and the router, with no static pruning.
# A recipe of your own lists only the keys that differ from these.

seed: 0
keep: 1.0             # share of the FFN neurons that static pruning keeps

calibration:
  window: 512         # tokens in a window
  windows: 24         # windows that the weights are fitted to
  held_out: 3         # further windows, on which each rung is measured
  gradient_windows: 6 # of the fitted windows, those that rank projections and neurons

# The activation rates that get a threshold, beside 1.0.
ladder: [0.85, 0.74, 0.62, 0.5]

router:
  length: 2048        # tokens of the text that it is distilled on
  steps: 100          # Adam steps for each layer

# A mode names a rung, and how many keys attention may read (null: all of them).
modes:
  conservative: {rate: 0.85, attention_budget: 4096}
  adaptive: {rate: 0.74, attention_budget: 2048}
  aggressive: {rate: 0.62, attention_budget: 1024}
