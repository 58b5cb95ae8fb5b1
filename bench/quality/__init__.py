"""What quantisation costs in the answers of real checkpoints, on real text and photographs."""
