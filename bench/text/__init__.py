"""Jobs on real checkpoints and real text, in padded batches."""
