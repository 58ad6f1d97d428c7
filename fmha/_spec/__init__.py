"""What a call is: its tensors, mask, scores and target. This layer imports no other."""
