"""What a fused op computes. Plans know no model format: passes recognize them, kernels run them."""
