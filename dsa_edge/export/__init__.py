"""From a checkpoint to a bundle: calibrate, prune, quantize, distil, emit."""
