"""The fast route: a decoder's layers as two ops each, over a KV cache that is written in place."""
