"""What Fusee must know of PyTorch's operators before it records them."""
