title: Jetson AGX Thor
modules: [p3834-0008]
arch: sm_110
sms: 20
memory_gb: 128
available_mb: 120000
clocks:
  bandwidth_gb_s: 273
  gpu_top_mhz: 1575
  gpu_steps_mhz: null  # from about 314
  memory_steps_mhz: null  # from 665.6 to 4266
rails:
  total: [VIN]
  included: [VDD_GPU, VDD_CPU_SOC_MSS, VIN_SYS_5V0]
unverified:
  - available_mb
  - clocks.bandwidth_gb_s
