# To add a board, copy this file. For Kubernetes, also copy a folder of kubernetes/boards, and list it in
# kubernetes/kustomization.yaml.
title: Jetson Orin Nano 8 GB
modules: [p3767-0003, p3767-0005]  # as in /proc/device-tree/compatible
arch: sm_87
sms: 8
memory_gb: 8
available_mb: 6000  # an estimate of what is free with no desktop and no other program
clocks:  # as flashed plain
  bandwidth_gb_s: 68
  gpu_top_mhz: 624.75
  gpu_steps_mhz: [306, 408, 510, 612, 624.75]
  memory_steps_mhz: [204, 665.6, 2133]
  modes:  # optional: the stock nvpmodel modes, for `plan` and the simulator
    - {name: 15W}
    - {name: 7W, gpu_mhz: 408, sms: 4}
super_clocks:  # optional: as flashed Super
  bandwidth_gb_s: 102
  gpu_top_mhz: 1020
  gpu_steps_mhz: [306, 408, 510, 612, 714, 816, 918, 1020]
  memory_steps_mhz: [204, 665.6, 2133, 3199]
  modes:
    - {name: 15W, gpu_mhz: 612, memory_mhz: 2133}
    - {name: 25W, gpu_mhz: 918}
    - {name: MAXN_SUPER}
    - {name: 7W, gpu_mhz: 408, memory_mhz: 2133, sms: 4}
rails:
  total: [VDD_IN]  # the rails whose sum is the board's power
  included: [VDD_CPU_GPU_CV, VDD_SOC]  # those that the total already counts
draw:  # optional: the simulator's constants, from benchmarks/fit_board_model.py
  idle_watts: 4.55
  gain: 0.93
  bus_bits: 128
  top_memory_watts: 1.81
unverified:  # keys that are recalled or inferred. The rest come from published files and logs
  - available_mb
  - clocks.bandwidth_gb_s
  - clocks.gpu_steps_mhz
  - clocks.memory_steps_mhz
  - super_clocks.bandwidth_gb_s
