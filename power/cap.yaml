# Hold the board's total to a limit. Give your own as --power cap:watts=15.
kind: cap
watts: 25
target_share: 0.8       # under this share of the top clock's speed, the activation rate falls too
rate_floor: aggressive  # but never under this mode's, nor under a mode that a request names
