"""Model families: their shapes, their tensors' names and the decoder that they share."""
