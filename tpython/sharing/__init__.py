"""Share GPUs between users: claims, picking, packing and taking turns."""
