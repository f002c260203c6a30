# Tokens/s of other runtimes, measured apart from speed.py in December 2026: an H100 80GB HBM3, batch 1,
# random weights, with a CUDA green context for 16 SMs. By SMs, shape and peer; then by context.
#   llama.cpp  commit f5e6915c2, Q4_0, flash attention, by llama-bench. `prefill` is of 4,096 tokens
#   PyTorch    2.11, built as torch_peer.py is
gpu: NVIDIA H100 80GB HBM3
sms:
  16:
    llama-3.2-1b:
      PyTorch: {512: 313, 8192: 252, 32768: 185}
      llama.cpp: {512: 236, 8192: 201, 32768: 137, prefill: 10009}
    smollm2-1.7b:
      PyTorch: {512: 217, 8192: 131, 32768: 62}
      llama.cpp: {512: 173, 8192: 142, 32768: 92, prefill: 4841}
  132:
    llama-3.2-1b:
      PyTorch: {512: 1174, 8192: 989, 32768: 754}
      llama.cpp: {512: 955, 8192: 835, 32768: 597, prefill: 43000}  # that prefill was noisy
    smollm2-1.7b:
      PyTorch: {512: 822, 8192: 566, 32768: 296}
      llama.cpp: {512: 676, 8192: 498, 32768: 272, prefill: 25881}
