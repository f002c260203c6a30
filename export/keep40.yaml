# The smallest bundle: 40% of the FFN neurons, and the small router. Expect a large loss of quality.
keep: 0.4
max_kl: 2.5
recovery_steps: 200
router: {kind: pooled}
