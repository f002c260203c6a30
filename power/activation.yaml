# The GPU's clock follows the counted activation rate. docs/power.md explains every key.
# The two rates default to points between the bundle's own modes: 0.56 and 0.67 with the default recipe.
kind: activation
low_mhz: 816
high_mhz: 1300.5
# With --allow-mode-switch, also take the tightest mode that allows each clock and needs no reboot.
low_nvpmodel: auto
high_nvpmodel: auto
