"""From the source's weights to codes: ranking, pruning, refitting and rounding."""
