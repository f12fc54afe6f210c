"""What mixes tokens in a layer: attention, or a recurrent state."""
