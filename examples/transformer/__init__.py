"""The same small transformer, implemented in Flax NNX, Flax Linen and Equinox."""
