"""The logic of the Flax layers, as pure functions that the NNX and Linen adapters share."""
