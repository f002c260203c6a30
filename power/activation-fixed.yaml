# The same rule at fixed rates. The default recipe's lowest rung is 0.4, so the low clock needs a
# recipe whose ladder goes under 0.25.
kind: activation
low_rate: 0.25
high_rate: 0.6
low_mhz: 816
high_mhz: 1300.5
low_nvpmodel: auto
high_nvpmodel: auto
