"""What a model's outputs mean: boxes, masks, classes, and the decoders that give them."""
